"""Reads a user's settings, from a YAML file or from the engine's launch line.

docs/configuration.md lists the settings. Reading them takes three steps:

1. `syntax` and `document` turn a file or an inline mapping into a tree of text with line numbers.
2. `resolve` checks each key of that tree against `schema`, and parses its value with `values`.
3. The result is a `Settings`, which holds the store's `StoreConfig`.

"Upstream" is Unified Cache Manager, whose configuration files this package accepts.
"""

from ucm_adapt.config.environment import environment_warnings
from ucm_adapt.config.resolve import read_file, read_mapping
from ucm_adapt.config.settings import Settings

__all__ = ["Settings", "environment_warnings", "read_file", "read_mapping"]
