"""The vLLM adapter. This package works as a `kv_connector_module_path`.

The connector is imported on first use, so that its engine-free parts can be used without vLLM.
"""


def __getattr__(name: str) -> object:
    if name == "UCMConnector":
        from ucm_adapt import gate, log

        # With nothing patched, this is the first that we hear of the start.
        log.configure()
        gate.require_fit("vllm")

        from ucm_adapt.vllm.connector import UCMConnector
        from ucm_adapt.vllm.startup import preflight

        preflight.require_sound_launch_unpatched()
        return UCMConnector
    from ucm_adapt.vllm.startup.other_connectors import refuse_as_replacement

    refuse_as_replacement(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
