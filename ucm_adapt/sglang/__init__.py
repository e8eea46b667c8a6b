"""The SGLang adapter. This package works as the `module_path` of a dynamic HiCache backend.

The backend is imported on first use, so that its engine-free parts can be used without SGLang.
"""


def __getattr__(name: str) -> object:
    if name == "UnifiedCacheStore":
        from ucm_adapt import gate, log

        # With nothing patched, this is the first that we hear of the start.
        log.use_stderr()
        log.configure()
        gate.require_fit("sglang")

        from ucm_adapt.sglang.backend import UnifiedCacheStore

        return UnifiedCacheStore
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
