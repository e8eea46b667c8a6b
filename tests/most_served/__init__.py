"""The most-served open models and their published launches, which `models.toml` lists."""

import itertools
import json
from pathlib import Path

from ucm_adapt.inputs import read_toml

MODELS = read_toml(Path(__file__).with_name("models.toml"))["models"]


def named(name):
    return next(model for model in MODELS if model["name"] == name)


def write_config(model, directory):
    """Makes `directory` a checkpoint of the model that has nothing but its configuration."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {"dtype": "bfloat16", **_expanded(model["config"])}
    (directory / model.get("config_file", "config.json")).write_text(json.dumps(config))
    if "config_file" in model:
        (directory / "consolidated.safetensors").touch()  # The engines know Mistral's format by it.
    return directory


def _expanded(value):
    if value == "null":
        return None
    if not isinstance(value, dict):
        return value
    if "cycle" in value:
        endless = itertools.chain(value.get("first", []), itertools.cycle(value["cycle"]))
        return [*itertools.islice(endless, value["length"]), *value.get("last", [])]
    return {key: _expanded(inner) for key, inner in value.items()}
