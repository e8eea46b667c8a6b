"""The engines' plugin entry points.

vLLM swallows an error from importing a plugin but not one from calling it, so everything that
can fail is imported inside the call.
"""

from ucm_adapt.compat.switch import binding_switch, patching_enabled


def vllm() -> None:
    """Called by vLLM in each of its processes."""
    start("vllm")
    if patching_enabled():
        from ucm_adapt.compat.matrix import is_installed

        if is_installed("vllm_ascend"):
            start("vllm_ascend")


def sglang() -> None:
    """Called by SGLang in each of its processes."""
    from ucm_adapt import log

    log.use_stderr()
    start("sglang")


def start(engine: str) -> None:
    """With `ENABLE_UCM_PATCH=1`, pass the gate and apply the engine's modules."""
    # Read here so that a bad value stops the start before any weights load.
    binding = binding_switch()
    if patching_enabled():
        from ucm_adapt import gate, log
        from ucm_adapt.compat.activation import activate

        log.configure()
        gate.require_fit(engine)
        activate(engine)
    elif binding:
        from ucm_adapt import log

        log.configure()
        log.logger.warning("%s has no effect: it needs ENABLE_UCM_PATCH=1", binding)
