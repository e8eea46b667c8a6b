"""The vLLM adapter. This package works as a `kv_connector_module_path`.

                    Touches vLLM's objects    Imports no engine
    Scheduler side  scheduler/                planner/
    Worker side     worker/                   transfer/

`connector.py` is the entry point, and the two sides talk through `messages.py`. Both learn from
`layers/` what the model keeps in its cache. The connector is imported on first use, so that
`planner` and `transfer` can be used without vLLM.
"""


def __getattr__(name: str) -> object:
    if name == "UCMConnector":
        from ucm_adapt import gate, log

        # Without ENABLE_UCM_PATCH=1, this is the first of our code that runs at a start.
        log.configure()
        gate.require_fit("vllm")

        from ucm_adapt.vllm.connector import UCMConnector
        from ucm_adapt.vllm.startup import preflight

        preflight.require_sound_launch_unpatched()
        return UCMConnector
    from ucm_adapt.vllm.startup.other_connectors import refuse_as_replacement

    refuse_as_replacement(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
