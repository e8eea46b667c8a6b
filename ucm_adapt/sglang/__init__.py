"""The SGLang adapter: a storage backend for HiCache, SGLang's hierarchical KV cache.

    backend     the class that SGLang calls from its storage threads to look up, load and save
    events      what the patches in `patches/hicache.py` tell the backend, and ask of it
    scheduler/  what each request may load and save
    startup/    the checks of a launch, and the opening of each rank's store
    namespace/  the fields that keep this server's pages apart from those of other models
    reporting   the thread that exports metrics and completes the lines of a trace
    runtime/    SGLang's flags, ranks and host pools, read in the same form on every release
    storage/    our settings and the transfers of pages, which import no engine

Each of these imports only those below it. This package also serves as the `module_path` of a
dynamic HiCache backend. It imports the backend on first use, so that `storage` can be imported
where SGLang is not installed.
"""


def __getattr__(name: str) -> object:
    if name == "UnifiedCacheStore":
        from ucm_adapt import gate, log

        # Without the patches, this is the first of our code to run in the server, so logging and
        # the check of an untested release are set up here.
        log.use_stderr()
        log.configure()
        gate.require_fit("sglang")

        from ucm_adapt.sglang.backend import UnifiedCacheStore

        return UnifiedCacheStore
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
