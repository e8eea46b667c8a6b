"""Why a check could not be made."""

from ucm_adapt.errors import UcmError


class TargetError(UcmError):
    """An engine or plugin cannot be found, fetched or opened."""


class SourceError(UcmError):
    """A source file, or one statement in it, is not Python that we can read."""
