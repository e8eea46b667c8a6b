"""The wording of the errors that refuse a launch."""

from __future__ import annotations

from ucm_adapt.errors import UnsupportedError

# The remedy for most of what is refused.
LEAVE_OUT = "start without it, or with another storage backend"


def cannot_cache(what: str, remedy: str = LEAVE_OUT) -> str:
    return f"ucm-adapt cannot cache {what}: {remedy}"


def refusal(what: str, remedy: str = LEAVE_OUT) -> UnsupportedError:
    """Returns the error for a feature that the launch has to do without."""
    return UnsupportedError(cannot_cache(what, remedy))
