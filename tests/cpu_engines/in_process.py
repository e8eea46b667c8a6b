"""A real vLLM engine in this process. After the first, each one starts in seconds."""

import contextlib
import os
from unittest import mock

DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 16 << 20,
    "block_size": 16,
    "max_model_len": 1024,
    "max_num_seqs": 16,
    "enable_prefix_caching": True,  # some releases leave it off for hybrid models
}


@contextlib.contextmanager
def starting_here():
    """Spares a tiny engine what is most of its time: full collections, and a second Python."""
    # The platform writes variables of its own, which must not reach later engines.
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        mock.patch("gc.collect"),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    ):
        yield


@contextlib.contextmanager
def in_process(model, **llm_args):
    """Yields a `vllm.LLM`. One at a time, since vLLM keeps its process groups in globals."""
    with starting_here():
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

        with contextlib.ExitStack() as stack:
            # These two also cover an engine that failed half-way through its start.
            stack.callback(cleanup_dist_env_and_memory)
            stack.callback(ensure_kv_transfer_shutdown)
            llm = LLM(str(model), **DEFAULTS | llm_args)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm
