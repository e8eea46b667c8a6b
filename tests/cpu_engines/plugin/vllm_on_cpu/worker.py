"""The worker class, which installs the torch kernels that a model needs before it is loaded."""

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker

from vllm_on_cpu import experts, libdevice, pipeline, sleep

# The Triton kernel for top-k and top-p fails in the interpreter, so use the torch version.
topk_topp_sampler.HAS_TRITON = False

libdevice.install()

# Stand-ins for the compiled operators that some of the tested releases look up.
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
for bound_but_never_called in (
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
):
    setattr(torch.ops._C, bound_but_never_called, None)


class TestWorker(CPUWorker):
    """vLLM's CPU worker, with stand-in kernels, no warm-up, and a GPU worker's sleep."""

    def load_model(self, *args, **kwargs):
        parallel = self.parallel_config
        if parallel.is_moe_model:
            experts.install()
        if parallel.enable_eplb:
            from vllm_on_cpu import balancing

            balancing.install(self.model_runner)
        has_states = self.model_config.is_hybrid or self.model_config.is_attention_free
        if has_states:
            from vllm_on_cpu import recurrent  # It is slow to import, so only on demand.

            recurrent.install()
        if self.model_config.use_mla:
            from vllm_on_cpu import latent_attention

            latent_attention.install()
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            from vllm_on_cpu import context_parallel

            context_parallel.install(parallel)
        super().load_model(*args, **kwargs)
        if has_states:
            recurrent.export_checkpoints(self.vllm_config)
        if parallel.pipeline_parallel_size > 1:
            pipeline.install(self.model_runner)

    def init_device(self):
        transfer = self.vllm_config.kv_transfer_config
        if transfer is not None and transfer.kv_connector == "OffloadingConnector":
            from vllm_on_cpu import offload  # It works only on the newest release.

            offload.install()
        # The V1 runner's sampler would otherwise spend many seconds in torch.compile.
        torch.compiler.set_stance("force_eager" if self.model_config.enforce_eager else "default")
        super().init_device()
        print(f"Model runner: {type(self.model_runner).__module__}", flush=True)
        # There is nothing to compile, and a warm-up at the largest batch takes minutes.
        self.model_runner.warming_up_model = lambda: None

    # vLLM's CPU worker ignores sleep and wake-up, so call the GPU worker's methods instead.

    def sleep(self, level=1):
        with sleep.standing_in(self.vllm_config), sleep.steady_memory():
            Worker.sleep(self, level)

    def wake_up(self, tags=None):
        with sleep.standing_in(self.vllm_config):
            Worker.wake_up(self, tags)
