"""A released name for `ucm_adapt.params`."""

from ucm_adapt.params import LAST_BLOCK, LOAD, NO_PARAMS, SAVE, Params, read_params

__all__ = ["LAST_BLOCK", "LOAD", "NO_PARAMS", "SAVE", "Params", "read_params"]
