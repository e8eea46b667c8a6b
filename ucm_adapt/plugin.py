"""The engines' plugin entry points.

vLLM swallows an error from importing a plugin but not one from calling it, so everything that
can fail is imported inside the call.
"""

from ucm_adapt.compat.switch import patching_enabled


def vllm() -> None:
    """Called by vLLM in each of its processes."""
    if patching_enabled():
        from ucm_adapt.compat.activation import activate

        activate("vllm")
