"""The engines' plugin entry points.

vLLM swallows an error from importing a plugin but not one from calling it, so everything that
can fail is imported inside the call.
"""

from ucm_adapt.compat.switch import patching_enabled


def vllm() -> None:
    """Called by vLLM in each of its processes."""
    start("vllm")


def start(engine: str) -> None:
    """With `ENABLE_UCM_PATCH=1`, pass the gate and apply the engine's modules."""
    if patching_enabled():
        from ucm_adapt import gate, log
        from ucm_adapt.compat.activation import activate

        log.configure()
        gate.require_fit(engine)
        activate(engine)
