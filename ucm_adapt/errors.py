"""The errors that a user can act on. Each message says what was found, where, and what to do."""


class UcmError(Exception):
    """The base of every error below."""


class ConfigError(UcmError):
    """A setting, or the file that holds it, is wrong."""


class UnsupportedError(UcmError):
    """The model, feature or KV layout cannot be cached correctly."""


class MatrixError(UcmError):
    """The compatibility matrix is malformed, or disagrees with the code."""


class CompatibilityError(UcmError):
    """The installed engine, or something beside it, does not fit our patches."""
