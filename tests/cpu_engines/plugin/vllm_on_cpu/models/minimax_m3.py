"""Runs MiniMax M3 on its classes for CUDA, and on the metadata of its Triton backends."""

import sys
import types

import wrapt

_CUDA_CLASSES = "vllm.models.minimax_m3.nvidia"


def _replace_kernels(model):
    from vllm.models.minimax_m3.common import indexer, sparse_attention

    from vllm_on_cpu.indexed import block_sparse

    def norm(layer, hidden, residual=None, mxfp8=False):
        total = hidden if residual is None else hidden + residual
        normalized = block_sparse.gemma_norm(total, layer.weight, layer.variance_epsilon)
        return normalized if residual is None else (normalized, total)

    model.MiniMAXGemmaRMSNorm.forward = norm
    model.ops.fused_minimax_m3_qknorm_rope_kv_insert = block_sparse.norm_rope_and_cache
    indexer.MiniMaxM3IndexerTritonImpl.forward = block_sparse.choose_blocks
    sparse_attention.MiniMaxM3SparseTritonImpl.forward = block_sparse.attend
    # Every MLP asks whether it can use a kernel of this package, which imports CUTLASS.
    gemm = types.SimpleNamespace(can_fuse_gemm1=lambda *layers: False)
    sys.modules[f"{_CUDA_CLASSES}.ops"] = types.SimpleNamespace(dense_gemm1_mxfp8=gemm)


def register():
    wrapt.register_post_import_hook(_replace_kernels, f"{_CUDA_CLASSES}.model")
