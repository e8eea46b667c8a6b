"""Runs vLLM's own GPU attention backends in an engine on the CPU."""

import contextlib
from unittest import mock

import torch
from vllm.platforms import current_platform

PATHS = {
    "FLASH_ATTN": "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend",
    "TRITON_ATTN": "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend",
    # Of FlashInfer's and Triton's backends, these two have only the pages.
    "NVFP4": "vllm_on_cpu.quantized_kv.NVFP4Backend",
    "PER_TOKEN": "vllm_on_cpu.quantized_kv.PerTokenBackend",
}


@contextlib.contextmanager
def backend(name):
    """Makes vLLM select that attention backend.

    Triton's kernels run in Triton's interpreter. FlashAttention's kernels are compiled for a GPU,
    so functions in torch replace them.
    """
    with contextlib.ExitStack() as stack:
        chooser = mock.patch.object(type(current_platform), "get_attn_backend_cls")
        stack.enter_context(chooser).return_value = PATHS[name]
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)))
        if name == "FLASH_ATTN":
            stack.enter_context(_flash_attention_3())
        _forget_the_choice()
        stack.callback(_forget_the_choice)
        yield


def _forget_the_choice():
    from vllm.v1.attention.selector import _cached_get_attn_backend

    _cached_get_attn_backend.cache_clear()


def _flash_attention_3():
    return mock.patch.multiple(
        "vllm.v1.attention.backends.flash_attn",
        create=True,
        get_flash_attn_version=lambda *_, **__: 3,
        get_scheduler_metadata=lambda cache_seqlens, **_: cache_seqlens.clone(),
        reshape_and_cache_flash=_write,
        flash_attn_varlen_func=_attend,
    )


def _write(key, value, key_cache, value_cache, slots, *_):
    real, size = slots >= 0, key_cache.shape[1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[real] // size, slots[real] % size] = new[: len(slots)][real]


def _attend(q, k, v, out, cu_seqlens_q, seqused_k, max_seqlen_k, block_table, **options):
    planned = options["scheduler_metadata"]
    assert planned is None or planned.equal(seqused_k), "scheduled for other lengths"
    assert block_table.dtype == seqused_k.dtype == torch.int32 and block_table.stride(1) == 1
    assert len(block_table) == len(seqused_k) == len(cu_seqlens_q) - 1
    assert seqused_k.max() <= max_seqlen_k <= block_table.shape[1] * k.shape[1]
    for row, length in enumerate(seqused_k.tolist()):
        start, end = cu_seqlens_q[row : row + 2].tolist()
        blocks = block_table[row, : -(-length // k.shape[1])]
        context = [cache[blocks].flatten(0, 1)[:length] for cache in (k, v)]
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (q[start:end], *context)),
            attn_mask=torch.ones(end - start, length).tril(length - end + start).bool(),
            scale=options["softmax_scale"],
            enable_gqa=True,
        ).transpose(0, 1)
