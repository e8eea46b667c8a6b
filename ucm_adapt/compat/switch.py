"""The `ENABLE_UCM_PATCH` switch, apart from activation so that leaving it off costs no import."""

import os

from ucm_adapt.errors import ConfigError

VARIABLE = "ENABLE_UCM_PATCH"


def patching_enabled() -> bool:
    value = os.environ.get(VARIABLE, "")
    word = value.strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("", "0", "false", "no", "off"):
        return False
    raise ConfigError(f"{VARIABLE}={value!r}: expected 1 or 0")
