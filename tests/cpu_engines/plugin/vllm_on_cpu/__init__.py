"""A vLLM platform that runs the official CUDA wheel on a CPU, with a GPU's KV layout.

The scheduler, KV cache manager, model runner and connector code are the release's own. The model
runner's kernels run in Triton's interpreter. Attention and the model's layers run in plain torch.
"""

from vllm_on_cpu import models


def platform():
    """The entry point, which names the platform's class for vLLM."""
    models.register()
    return "vllm_on_cpu.platform_.TestPlatform"
