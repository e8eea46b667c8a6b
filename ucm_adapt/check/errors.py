"""The errors that keep the check from reading a release, a plugin or a file."""

from ucm_adapt.errors import UcmError


class TargetError(UcmError):
    """An engine or a plugin cannot be found, fetched or opened. The command fails."""


class SourceError(UcmError):
    """A file or a statement cannot be read. The check goes on, and reports it as undecided."""
