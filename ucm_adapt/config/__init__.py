"""Settings, from upstream's YAML or from the launch line. docs/configuration.md lists them."""

from ucm_adapt.config.environment import environment_warnings
from ucm_adapt.config.resolve import read_file, read_mapping
from ucm_adapt.config.settings import HealthConfig, Settings, StoreConfig

__all__ = [
    "HealthConfig",
    "Settings",
    "StoreConfig",
    "environment_warnings",
    "read_file",
    "read_mapping",
]
