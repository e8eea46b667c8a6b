"""Builds the launch lines of SGLang servers that use our backend."""

import pytest

from tests.cpu_engines.serving import StartError
from tests.cpu_engines.sglang_server import Server, backend
from tests.scenarios.asking import BLOCK

# By default, SGLang stops waiting for a load after a timeout, which a busy machine sometimes
# exceeds. With this policy a request always waits for its load.
WAIT_FOR_LOADS = ("--hicache-storage-prefetch-policy", "wait_complete")
UNPATCHED = {"ENABLE_UCM_PATCH": "0"}
OURS = {"backend_name": "ucm", "module_path": "ucm_adapt.sglang", "class_name": "UnifiedCacheStore"}


def dynamic(**settings):
    """Returns the flags that load our backend as a `dynamic` one, which needs no patch."""
    return ("--enable-hierarchical-cache", *backend(OURS | settings, "dynamic"))


def serve(model, store, *flags, ranks=1, hybrid=False, env=(), forked=True, **settings):
    """Returns a server, not yet started, that uses the backend `ucm` with these settings.

    Unless they say otherwise, a chunk has `BLOCK` tokens, so that a test can count blocks as files.
    A setting that is None is left out.
    """
    settings = {"storage_backends": store, "chunk_tokens": BLOCK, **settings}
    flags += backend({key: value for key, value in settings.items() if value is not None})
    options = {"ranks": ranks, "hybrid": hybrid, "env": env, "forked": forked}
    return serve_with(model, store.parent, *flags, **options)


def serve_with(model, directory, *flags, ranks=1, hybrid=False, env=(), forked=True):
    """Returns a server that is not yet started. Unlike with `serve`, `flags` name the backend."""
    flags = ("--context-length", 1024, "--tp-size", ranks, *WAIT_FOR_LOADS, *flags)
    stages = flags[flags.index("--pp-size") + 1] if "--pp-size" in flags else 1
    if ranks * stages > 1:
        cores = "|".join(str(rank % 2) for rank in range(ranks * stages))
        env = {"SGLANG_CPU_OMP_THREADS_BIND": cores, **dict(env)}
    # Without CUDA, SGLang caches a hybrid model's states only if a page has one token.
    page = 1 if hybrid else BLOCK
    # Only a new interpreter reads variables such as PYTHONPATH.
    forked = forked and not any(name.startswith("PYTHON") for name in dict(env))
    return Server(model, *flags, directory=directory, block_tokens=page, env=env, forked=forked)


def log_of_failed(server):
    """Starts a server that has to fail and to leave no process behind, and returns its log."""
    with pytest.raises(StartError) as failed, server:
        pass
    assert failed.value.survivors == []
    return str(failed.value)
