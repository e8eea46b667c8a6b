"""The platform class, which selects the test worker and the torch attention backends."""

import os
import sys

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_on_cpu import llava

KV_CACHE_BYTES = 512 << 20

# If these CPU features were reported, vLLM would select kernels that the CUDA wheel does not have.
torch.cpu._is_avx512_bf16_supported = lambda: False
torch.cpu._is_amx_tile_supported = lambda: False

# This module looks up compiled operators as it is imported. Models that fuse an all-reduce with a
# norm take an ImportError from it to mean that they cannot.
sys.modules["vllm.compilation.passes.fusion.allreduce_rms_fusion"] = None

# This cannot wait for the worker, because vLLM also imports models in a process that has none.
llava.install()


class TestPlatform(CpuPlatform):
    """vLLM's CPU platform, changed to keep the settings that a GPU would get."""

    @classmethod
    def import_kernels(cls):
        """Import nothing, because the wheel's compiled kernels need CUDA."""

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, *args, **kwargs):
        if attn_selector_config.use_mla and attn_selector_config.use_sparse:
            return "vllm_on_cpu.indexed.sparse_mla.SparseBackend"
        if attn_selector_config.use_mla:
            return "vllm_on_cpu.latent_attention.LatentBackend"
        return "vllm_on_cpu.attention.TorchBackend"

    @classmethod
    def check_and_update_config(cls, config):
        parallel, scheduler, cache = (
            config.parallel_config,
            config.scheduler_config,
            config.cache_config,
        )
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_on_cpu.worker.TestWorker"
        # By default, vLLM would take most of the machine's memory for its KV cache.
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        cache.gpu_memory_utilization = 0.05

        # Some releases default to the mode "all" for Mamba2, which our torch kernels lack.
        if getattr(cache, "mamba_cache_mode", None) == "all":
            cache.mamba_cache_mode = "align"

        # `CpuPlatform` overrides these settings. Note the values that a GPU would get, and
        # restore them afterwards.
        kept = [
            (section, name, getattr(section, name))
            for section, name in (
                (parallel, "distributed_executor_backend"),
                (scheduler, "async_scheduling"),
                (scheduler, "enable_chunked_prefill"),
                (scheduler, "max_num_batched_tokens"),
                (cache, "enable_prefix_caching"),
            )
        ]
        block_size = cache.block_size
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if config.model_config is not None and config.model_config.use_mla:
            # Otherwise `CpuPlatform` refuses a model that has both MLA and recurrent layers.
            cache.enable_prefix_caching = False
        super().check_and_update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
        for setting in kept:
            setattr(*setting)
        if cache.user_specified_block_size:
            cache.block_size = block_size

        config.compilation_config.custom_ops = ["none"]
        if hasattr(config.kernel_config, "enable_jit_warmup"):
            config.kernel_config.enable_jit_warmup = False
