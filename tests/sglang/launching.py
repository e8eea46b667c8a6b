from tests.cpu_engines.sglang_server import Server, backend
from tests.scenarios.asking import BLOCK

# By default a request waits for storage for a time, which a busy machine would now and then pass.
PATIENT = ("--hicache-storage-prefetch-policy", "wait_complete")
UNPATCHED = {"ENABLE_UCM_PATCH": "0"}
OURS = {"backend_name": "ucm", "module_path": "ucm_adapt.sglang", "class_name": "UnifiedCacheStore"}


def dynamic(**settings):
    return ("--enable-hierarchical-cache", *backend(OURS | settings, "dynamic"))


def serve(model, store, *flags, ranks=1, hybrid=False, env=(), **settings):
    flags += backend({"storage_backends": store, **settings})
    return serve_with(model, store.parent, *flags, ranks=ranks, hybrid=hybrid, env=env)


def serve_with(model, directory, *flags, ranks=1, hybrid=False, env=()):
    """`flags` name the backend."""
    flags = ("--context-length", 1024, "--tp-size", ranks, *PATIENT, *flags)
    if ranks > 1:
        env = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", **dict(env)}
    # Without CUDA, SGLang keeps states only for pages of one token.
    return Server(model, *flags, directory=directory, block_tokens=1 if hybrid else BLOCK, env=env)
