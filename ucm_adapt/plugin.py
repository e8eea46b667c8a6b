"""The entry points through which vLLM and SGLang load ucm-adapt as a plugin.

vLLM swallows an error from importing a plugin, but not an error from calling it. So everything
that can fail is imported inside the functions, where a failure stops the start.
"""

from ucm_adapt.compat.switch import binding_switch, patching_enabled


def vllm() -> None:
    """vLLM calls this in each of its processes. It also starts vllm-ascend's patches, if needed."""
    start("vllm")
    if patching_enabled():
        from ucm_adapt.compat.matrix import is_installed

        if is_installed("vllm_ascend"):
            start("vllm_ascend")


def sglang() -> None:
    """SGLang calls this in each of its processes."""
    from ucm_adapt import log

    log.use_stderr()
    start("sglang")


def start(engine: str) -> None:
    """With `ENABLE_UCM_PATCH=1`, checks that the engine's release fits and applies its patches."""
    # The binding variable is read this early so that a bad value stops the start before any
    # weights load.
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
