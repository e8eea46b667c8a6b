"""The fused kernels of the models' CUDA classes, which are too slow in Triton's interpreter."""

import torch
from torch.nn.functional import layer_norm, rms_norm

from vllm_on_cpu.indexed import indexer, pages


def rotate(values, positions, cos_sin_table, interleaved):
    """Applies RoPE to the first channels of `values`, which is [tokens, heads, channels]."""
    cos, sin = cos_sin_table[positions, None].chunk(2, dim=-1)
    half, rotated = cos.shape[-1], values.clone()
    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    rotated[..., first] = values[..., first] * cos - values[..., second] * sin
    rotated[..., second] = values[..., second] * cos + values[..., first] * sin
    return rotated


def fused_indexer_q_rope_quant(positions, queries, table, weights, scale, head_scale, is_neox):
    """Returns the indexer's queries in fp8, and the heads' weights, which take their scales."""
    queries, scales = pages.quantize(rotate(queries, positions, table, interleaved=not is_neox))
    return queries, weights * scales.squeeze(-1) * scale * head_scale


def fused_norm_rope(positions, *inputs, slot_mapping, mla_kv_cache, indexer_k_cache, **options):
    """Caches the latent and the indexer's key, and returns the normalised query."""
    query, latent, (rotary, table), index = inputs[:3], inputs[3:6], inputs[6:8], inputs[8:13]
    if mla_kv_cache is not None:
        rotary = rotate(rotary[:, None], positions, table, interleaved=True)
        pages.write_latents(mla_kv_cache, slot_mapping, _normalized(*latent), rotary)
    if indexer_k_cache is not None:
        keys, weight, bias, eps, table = index
        keys = layer_norm(keys.float(), weight.shape, weight, bias, eps)
        keys = rotate(keys[:, None], positions, table, options["index_rope_interleave"])
        slots = options.get("indexer_slot_mapping", slot_mapping)
        pages.write_index_keys(indexer_k_cache, slots, keys[:, 0])
    return _normalized(*query)


def fused_q(positions, rotary, table, index_queries, index_table, *inputs, **options):
    """Returns the indexer's queries and weights, and the rotary channels of MLA's query."""
    rotary = rotate(rotary, positions, table, interleaved=True)
    if index_queries is None:
        return None, None, rotary
    weights_and_scales, is_neox = inputs[-3:], not options["index_rope_interleave"]
    index = (positions, index_queries, index_table, *weights_and_scales, is_neox)
    return *fused_indexer_q_rope_quant(*index), rotary


def sparse_attn_indexer(hidden, layer, cache, queries, scales, keys, weights, *sizes, **options):
    return indexer.choose_tokens(layer, cache, queries, keys, weights, chosen=sizes[-1])


def fused_eh_norm(positions, embeddings, hidden, embedding_weight, hidden_weight, eps):
    """A draft layer's input. The first token has no embedding."""
    embeddings = _normalized(embeddings * (positions > 0)[:, None], embedding_weight, eps)
    return torch.cat([embeddings, _normalized(hidden, hidden_weight, eps)], dim=-1)


def _normalized(values, weight, eps):
    return rms_norm(values, weight.shape, weight, eps)
