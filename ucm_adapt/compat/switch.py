"""Switches in the environment, apart from activation so that leaving them off costs no import."""

import os

from ucm_adapt.errors import ConfigError

VARIABLE = "ENABLE_UCM_PATCH"
BINDING_VARIABLES = ("UCM_CPU_AFFINITY", "VLLM_CPU_AFFINITY")  # the second is upstream's


def patching_enabled() -> bool:
    return is_on(VARIABLE)


def binding_switch() -> str | None:
    """The variable that turns CPU binding on, if one does."""
    on = [variable for variable in BINDING_VARIABLES if is_on(variable)]
    return on[0] if on else None


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    word = value.strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("", "0", "false", "no", "off"):
        return False
    raise ConfigError(f"{variable}={value!r}: expected 1 or 0")
