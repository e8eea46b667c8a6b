"""Says what is wrong with `--model`, where an engine's own error would not."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from ucm_adapt.errors import ConfigError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# The second is the file of Mistral's own format.
_CONFIG_FILES = ("config.json", "params.json")
_NETWORK_PACKAGES = ("huggingface_hub", "httpx", "requests")


def require_readable(model: str) -> None:
    """Raises unless `model` is a directory with a JSON configuration, or may be a hub's name."""
    if not os.path.isdir(model):
        if os.path.exists(model):
            raise ConfigError(f"--model {model} is a file: name the directory that has config.json")
        if not _HUB_NAME.fullmatch(model):
            raise ConfigError(f"--model {model}: there is no such directory")
        return
    files = [Path(model, name) for name in _CONFIG_FILES if Path(model, name).exists()]
    if not files:
        raise ConfigError(f"--model {model}: the directory has no config.json")
    for file in files:
        _require_json_object(file)


def explain(model: str, error: BaseException | None) -> str | None:
    """Explains an engine's error, if a hub or a model's own code was its cause."""
    while error is not None:
        if "trust_remote_code" in str(error):
            return f"{model} has code of its own: if you trust it, add --trust-remote-code"
        if type(error).__module__.startswith(_NETWORK_PACKAGES) and not os.path.isdir(model):
            first_line = str(error).strip().partition("\n")[0]
            return (
                f"{model} is not a directory, and the hub did not give its config.json "
                f"({first_line}): check the name, the network and HF_TOKEN, or name a directory"
            )
        error = error.__cause__ or error.__context__
    return None


def _require_json_object(file: Path) -> None:
    """Reads the file as the engines do, which take neither a byte order mark nor UTF-16."""
    try:
        config = json.loads(file.read_text(encoding="utf-8"))
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: it is not in UTF-8: save it so") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}:{error.lineno}: it is not JSON: {error.msg}") from None
    if not isinstance(config, dict):
        raise ConfigError(f'{file}: it needs one JSON object, with keys such as "model_type"')
