"""A vLLM platform that runs the official CUDA wheel on a CPU, with a GPU's KV layout.

The scheduler, cache manager, model runner and connector code are the release's own. The runner's
kernels run in Triton's interpreter, and layers and attention in plain torch.
"""


def platform():
    return "vllm_on_cpu.platform_.TestPlatform"
