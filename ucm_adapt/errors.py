"""The errors that a user can act on. Each message says what was found, where, and what to do."""


class UcmError(Exception):
    """The base class of every error that ucm-adapt raises for a user to read."""


class ConfigError(UcmError):
    """A setting, or the file that holds it, is wrong."""


class UnsupportedError(UcmError):
    """The model, feature or KV layout cannot be cached correctly."""


class MatrixError(UcmError):
    """The compatibility matrix is malformed, or disagrees with the code."""


class CompatibilityError(UcmError):
    """The installed engine, or a package that is installed with it, does not fit our patches."""
