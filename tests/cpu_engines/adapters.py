"""Makes random LoRA adapters in PEFT's format, and models that have such an adapter merged in."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
PROJECTOR = ("linear_1", "linear_2")  # The layers from the vision tower to the language model.


def _key(weight_name, factor):
    return f"base_model.model.{weight_name.removesuffix('.weight')}.lora_{factor}.weight"


def _targets(weights, targets):
    endings = tuple(f".{target}.weight" for target in targets)
    return [name for name in sorted(weights) if name.endswith(endings)]


def make_adapter(directory, model, seed, targets=TARGETS):
    """Write an adapter. With the default targets, it changes the KV of every attention layer."""
    weights, factors = load_file(Path(model, "model.safetensors")), {}
    generator = torch.Generator().manual_seed(seed)
    for name in _targets(weights, targets):
        outputs, inputs = weights[name].shape
        factors[_key(name, "A")] = 0.2 * torch.randn(RANK, inputs, generator=generator)
        factors[_key(name, "B")] = 0.2 * torch.randn(outputs, RANK, generator=generator)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, "adapter_config.json").write_text(json.dumps(config))
    save_file(factors, Path(directory, "adapter_model.safetensors"))
    return directory


def merged(directory, model, adapter):
    """Write a copy of the model with the adapter merged in, which `models.reference` can run."""
    shutil.copytree(model, directory)
    weights = load_file(Path(model, "model.safetensors"))
    factors = load_file(Path(adapter, "adapter_model.safetensors"))
    targets = json.loads(Path(adapter, "adapter_config.json").read_text())["target_modules"]
    for name in _targets(weights, targets):
        weights[name] = weights[name] + factors[_key(name, "B")] @ factors[_key(name, "A")]
    save_file(weights, Path(directory, "model.safetensors"), {"format": "pt"})
    return directory
