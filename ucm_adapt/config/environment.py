"""Warns about, or refuses, those of upstream's environment variables that have no effect here."""

from __future__ import annotations

import os

from ucm_adapt.errors import ConfigError

_OFF = ("", "0", "false", "no", "off")
_TO_STDERR = "the log goes to the engine's standard error"

# Each table gives the reason, by the variable's name.
REFUSED = {
    "VLLM_USE_REROPE": "ReRoPE is not provided",
}
WARNED = {
    "VLLM_HASH_ATTENTION": "GSAOnDevice keeps its own hashes",
    "ENABLE_SPARSE": "it needs ucm_sparse_config",
    "UCM_LOG_PATH": _TO_STDERR,
    "UCM_LOG_TO_FILE": _TO_STDERR,
    "UCM_LOG_MAX_FILES": _TO_STDERR,
    "UCM_LOG_MAX_SIZE": _TO_STDERR,
    "UCM_CAPTURE_VLLM_LOG": _TO_STDERR,
    "UCM_LOG_RATE_LIMIT_ENABLE": "only repeated warnings are held back",
    "UCM_LOG_RATE_LIMIT_WINDOW_MS": "only repeated warnings are held back",
    "UCM_LOG_RATE_LIMIT_MAX_LOGS": "only repeated warnings are held back",
}


def environment_warnings(sparse: bool = False) -> list[str]:
    """Return a warning for each variable that is set but has no effect.

    Raises `ConfigError` for a variable that is refused. `sparse` says whether the settings have
    `ucm_sparse_config`, without which `ENABLE_SPARSE` has no effect.
    """
    enabled = {name for name, value in os.environ.items() if value.strip().lower() not in _OFF}
    for name, reason in REFUSED.items():
        if name in enabled:
            raise ConfigError(f"{name} is not supported: {reason}; unset it")
    warned = dict(WARNED)
    if sparse:
        del warned["ENABLE_SPARSE"]
    # Our plugin warns about these too, but it does not run if VLLM_PLUGINS leaves it out.
    if "ENABLE_UCM_PATCH" not in enabled:
        warned["UCM_CPU_AFFINITY"] = warned["VLLM_CPU_AFFINITY"] = "it needs ENABLE_UCM_PATCH=1"
    return [f"{name} has no effect: {reason}" for name, reason in warned.items() if name in enabled]
