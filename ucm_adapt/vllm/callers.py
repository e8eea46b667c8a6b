"""A released name for `ucm_adapt.engine.callers`."""

from ucm_adapt.engine.callers import enclosing

__all__ = ["enclosing"]
