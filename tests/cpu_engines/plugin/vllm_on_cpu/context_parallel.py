"""Lets the torch attention backends run under decode and prefill context parallelism.

vLLM itself decides which rank writes a token's KV, and in which slot. Under DCP each rank then
reads the shares of all the ranks in its group, so a wrong share on any of them changes the answer.
"""

import sys

import wrapt
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import AttentionImplBase

from vllm_on_cpu import attention, latent_attention


def whole(kv_cache, interleave):
    """Gathers the group's pages, `[..., tokens, channels]`, into pages with all their tokens."""
    shares = get_dcp_group().all_gather(kv_cache.contiguous()[None], dim=0)
    return shares.unflatten(-2, (-1, interleave)).movedim(0, -3).flatten(-4, -2)


def weigh_by_share(output, lses, rank, *args, **kwargs):
    """Scales a rank's output by its part of the softmax, so that the ranks' outputs add up."""
    total = lses.logsumexp(0)
    return output * (lses[rank] - total).exp()[..., None], total


def _with_equal_weight(output, lse):
    """vLLM merges the ranks' outputs under MLA. They are all complete here, so none weighs more."""
    return output, output.new_zeros(output.shape[:2])


def install(parallel):
    if parallel.decode_context_parallel_size > 1:
        _install_decode(parallel)
    if parallel.prefill_context_parallel_size > 1:
        _install_prefill()


def _install_decode(parallel):
    AttentionImplBase.can_return_lse_for_decode = True

    def gathered(impl, kv_cache):
        is_shared_out = impl.dcp_world_size > 1 and kv_cache.numel()
        return whole(kv_cache, parallel.cp_kv_cache_interleave_size) if is_shared_out else kv_cache

    @wrapt.patch_function_wrapper(attention, "Attention.forward")
    def attend(wrapped, impl, args, kwargs):
        layer, query, key, value, kv_cache, *rest = args
        return wrapped(layer, query, key, value, gathered(impl, kv_cache), *rest, **kwargs)

    @wrapt.patch_function_wrapper(latent_attention, "LatentAttention.forward_mqa")
    def attend_latent(wrapped, impl, args, kwargs):
        query, kv_cache, *rest = args
        return _with_equal_weight(*wrapped(query, gathered(impl, kv_cache), *rest, **kwargs))

    @wrapt.when_imported("vllm_on_cpu.indexed.sparse_mla")
    def read_indexed_pages(sparse_mla):
        read, attend = sparse_mla.pages.read_rows, sparse_mla.SparseAttention.forward_mqa
        interleave = parallel.cp_kv_cache_interleave_size
        sparse_mla.pages.read_rows = lambda cache, *rows: read(whole(cache, interleave), *rows)
        sparse_mla.SparseAttention.forward_mqa = lambda *args: _with_equal_weight(*attend(*args))

    @wrapt.patch_function_wrapper(latent_attention, "Builder.build")
    def build(wrapped, builder, args, kwargs):
        metadata = wrapped(*args, **kwargs)
        metadata.decode = metadata  # The merge reads `decode.seq_lens`.
        return metadata

    # vLLM's own kernel is right, but takes seconds in Triton's interpreter.
    for name in ("vllm.v1.attention.ops.common", "vllm.v1.attention.ops.dcp"):
        if hasattr(module := sys.modules.get(name), "correct_attn_out"):
            module.correct_attn_out = weigh_by_share


def _install_prefill():
    @wrapt.patch_function_wrapper(mla_attention, "maybe_gather_mla_latent_cache_inputs")
    def gather(wrapped, _, args, kwargs):
        """The backend calls every token a decode, and vLLM would gather only the prefills' KV."""
        latent, rotary, slots, decode_tokens, *rest = args
        return wrapped(latent, rotary, slots, decode_tokens and 0, *rest, **kwargs)
