"""Has Gemma 4 take its unfused paths, which need none of SGLang's kernels for a CPU."""

OPERATORS = (
    *("gemma_qkv_rmsnorm_cpu", "gemma_rmsnorm_residual_scalar_cpu", "gemma4_fused_routing_cpu"),
    *("gemma_dual_rmsnorm_residual_scalar_cpu", "gemma_routing_post_topk_cpu"),
)


def lend_to(model):
    model._is_cpu = False
