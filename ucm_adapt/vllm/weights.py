"""A released name for `ucm_adapt.engine.weights`."""

from ucm_adapt.engine.weights import SAMPLES, fingerprint

__all__ = ["SAMPLES", "fingerprint"]
