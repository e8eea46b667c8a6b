"""The `variables` topic: environment variables that would stop a server, or have no effect."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from ucm_adapt.compat import switch
from ucm_adapt.config import environment_warnings
from ucm_adapt.errors import ConfigError
from ucm_adapt.tools.doctor.findings import Finding, Topic

_EXPANDABLE = "expandable_segments:True"
_PLUGIN_LISTS = {"vllm": "VLLM_PLUGINS", "sglang": "SGLANG_PLUGINS"}
_TOPIC = Topic("variables")


def diagnose(engines: Collection[str], sparse: bool) -> Iterator[Finding]:
    try:
        # Each of these calls raises if its variable has an invalid value.
        switch.patching_enabled()
        switch.binding_switch()
        for warning in environment_warnings(sparse):
            yield _TOPIC.warning(warning, "unset it, or give it what it needs")
    except ConfigError as error:
        yield _TOPIC.problem(str(error), "correct or unset that variable")

    for engine, variable in _PLUGIN_LISTS.items():
        allowed = [name.strip() for name in os.environ.get(variable, "ucm_adapt").split(",")]
        # An empty list means no plugins to vLLM, but all plugins to SGLang.
        if engine in engines and "ucm_adapt" not in allowed and (engine == "vllm" or any(allowed)):
            text = f"{variable} leaves out our plugin, so ENABLE_UCM_PATCH=1 would do nothing"
            yield _TOPIC.problem(text, f"add ucm_adapt to {variable}")

    if "vllm" in engines:
        yield from _diagnose_allocator()


def _diagnose_allocator() -> Iterator[Finding]:
    """Looks for torch's expandable segments, which vLLM does not allow with a KV connector.

    vLLM looks for this exact text, and only in the older of torch's two variables.
    """
    fix = (
        f"remove {_EXPANDABLE} from it, or launch with --enable-cumem-allocator, "
        "which --enable-sleep-mode implies"
    )
    if _EXPANDABLE in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        text = f"PYTORCH_CUDA_ALLOC_CONF has {_EXPANDABLE}, with which vLLM refuses any connector"
        yield _TOPIC.problem(text, fix)
    if _EXPANDABLE in os.environ.get("PYTORCH_ALLOC_CONF", ""):
        text = (
            f"PYTORCH_ALLOC_CONF has {_EXPANDABLE}, which vLLM holds to be unsafe with any "
            "connector, though it refuses it only in PYTORCH_CUDA_ALLOC_CONF"
        )
        yield _TOPIC.warning(text, fix)
