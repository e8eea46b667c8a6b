"""Writes a checkpoint from the shapes of its tensors, whichever transformers is installed."""

import json
from pathlib import Path

import safetensors.torch
import torch


def prefixed(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def write_checkpoint(directory, config, shapes, files=("config.json", "model.safetensors")):
    """Saves the configuration, and a random tensor of each shape. `files` names the two files.

    A matrix keeps the scale of its input, and a vector is close to one, like a norm's weight.
    """
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = noise * shape[-1] ** -0.5 if len(shape) > 1 else 1 + noise / 10
    config_file, weights_file = (Path(directory, name) for name in files)
    config_file.parent.mkdir(parents=True, exist_ok=True)
    config_file.write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, weights_file, {"format": "pt"})
