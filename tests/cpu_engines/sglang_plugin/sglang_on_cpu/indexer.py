"""DeepSeek's indexer in plain torch, on SGLang's own pool of its keys.

A page of that pool has the keys of all its tokens as 8-bit floats, and then their scales.
"""

from unittest import mock

import torch

from sglang_on_cpu.paged_attention import requests_of

_FP8 = torch.float8_e4m3fn


def ask_no_gpu(model_hook):
    """SGLang would choose the KV's type and the kernels of such a model by the GPU's generation."""
    model_hook._dsa_kv_cache_dtype_default = model_hook._dsa_split_backend_resolution = lambda _: {}
    on_hopper = mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0))
    adjust = model_hook.handle_model_specific_adjustments
    model_hook.handle_model_specific_adjustments = on_hopper(adjust)


def lend_to(module):
    module.Indexer.forward = _choose_tokens


def _choose_tokens(self, x, q_lora, positions, forward_batch, layer_id, **_):
    """Stores the batch's keys, and returns the positions that each of its tokens attends to."""
    from sglang.srt.model_executor.forward_context import get_attn_backend

    backend = get_attn_backend()
    queries = self.wq_b(q_lora)[0].view(len(x), self.n_heads, self.head_dim)
    keys = self.k_norm.forward_native(self.wk(x)[0])[:, None]
    rotary = slice(self.rope_head_dim)
    queries[..., rotary], keys[..., rotary] = self.rotary_emb.forward_native(
        positions, queries[..., rotary].contiguous(), keys[..., rotary].contiguous()
    )
    weights = x @ self.weights_proj.weight.to(x.dtype).T

    pool = backend.token_to_kv_pool
    pages, size = pool.get_index_k_with_scale_buffer(layer_id), pool.page_size
    codes = pages[:, : size * self.head_dim].view(-1, size, self.head_dim)
    scales = pages[:, size * self.head_dim :].view(torch.float32)
    written = forward_batch.out_cache_loc.long()
    scale = keys[:, 0].abs().amax(-1) / torch.finfo(_FP8).max
    codes[written // size, written % size] = (
        (keys[:, 0] / scale[:, None]).to(_FP8).view(torch.uint8)
    )
    scales[written // size, written % size] = scale

    chosen = torch.full((len(x), self.index_topk), -1)
    for rows, slots in requests_of(forward_batch, backend.req_to_token_pool.req_to_token):
        at = slots // size, slots % size
        stored = codes[at].view(_FP8).float() * scales[at][:, None]
        scores = torch.einsum("qh,qht->qt", weights[rows], (queries[rows] @ stored.T).relu())
        own = torch.arange(len(slots) - len(scores), len(slots))
        scores = scores.masked_fill(torch.arange(len(slots)) > own[:, None], -torch.inf)
        # A stable order, so that equal scores choose the same tokens however a prompt is divided.
        best = scores.sort(descending=True, stable=True).indices[:, : self.index_topk]
        chosen[rows, : best.shape[1]] = best
    return chosen
