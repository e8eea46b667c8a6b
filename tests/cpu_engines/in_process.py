"""Starts a real vLLM engine in this process. After the first, each engine starts in seconds."""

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
    "enable_prefix_caching": True,  # Some releases leave it off for hybrid models.
}


@contextlib.contextmanager
def starting_here():
    """Make vLLM start in this process, and skip what takes most of a tiny engine's start.

    That is full garbage collections, and the subprocess in which vLLM inspects a model's class.
    """
    # `patch.dict` also undoes the variables that vLLM's platform sets, which later engines must
    # not inherit.
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        mock.patch("gc.collect"),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    ):
        yield


@contextlib.contextmanager
def in_process(model, **llm_args):
    """Yield a `vllm.LLM`. Only one can exist at a time, since vLLM's process groups are global."""
    with starting_here():
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

        # A `Template` leaves its process groups behind, and they lack the one that experts need.
        cleanup_dist_env_and_memory()
        with contextlib.ExitStack() as stack:
            # Register these first, so that they also clean up after a start that fails halfway.
            stack.callback(cleanup_dist_env_and_memory)
            stack.callback(ensure_kv_transfer_shutdown)
            llm = LLM(str(model), **DEFAULTS | llm_args)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            yield llm
