"""MiniMax M3's variant, in which the indexer chooses whole blocks for each KV head of plain GQA."""

from itertools import accumulate

import torch
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention
from vllm.forward_context import get_forward_context

from vllm_on_cpu.indexed import pages
from vllm_on_cpu.indexed.fused import rotate


def gemma_norm(values, weight, eps):
    return rms_norm(values, weight.shape, 1 + weight, eps)


def norm_rope_and_cache(qkv, q_weight, k_weight, table, positions, *args, **options):
    """`qkv` has q, k and v. On a sparse layer, the indexer's queries and its one key follow."""
    heads, kv_heads, _, eps, *sparse = args

    def prepare(part, weight):
        part.copy_(rotate(gemma_norm(part, weight, eps), positions, table, interleaved=False))

    by_head = qkv.unflatten(1, (-1, len(q_weight)))
    ends = list(accumulate([heads, kv_heads, kv_heads, kv_heads]))
    query, key, value, index_query, index_key = by_head.tensor_split(ends, dim=1)
    prepare(query, q_weight)
    prepare(key, k_weight)
    if not sparse:
        return
    index_q_weight, index_k_weight, _, slots, index_slots, cache, index_cache, *outputs = sparse
    prepare(index_query, index_q_weight)
    prepare(index_key, index_k_weight)
    pages.write_rows(cache.transpose(1, 2), slots, torch.cat([key, value], dim=-1))
    pages.write_rows(index_cache, index_slots, index_key[:, 0].to(index_cache.dtype))
    _, query_out, index_query_out, _ = outputs
    query_out.copy_(query.flatten(1))
    index_query_out.copy_(index_query.flatten(1))


def choose_blocks(indexer, queries):
    """A block scores as its best key does, and a token always gets the block that it is in."""
    cache, size = indexer.index_cache, indexer.block_size
    queries = queries.unflatten(1, (indexer.num_index_heads, -1)).float()
    chosen = indexer.topk_indices_buffer.view(-1, indexer.num_index_heads, indexer.topk_blocks)
    for tokens, block_table, length in _requests_of(cache.prefix):
        keys = pages.read_rows(cache.kv_cache, block_table, length).float()
        scores = pad(queries[tokens] @ keys.T, (0, -length % size))
        scores = scores.unflatten(-1, (-1, size)).amax(-1)
        own = torch.arange(length - len(scores), length)[:, None, None] // size
        blocks = torch.arange(scores.shape[-1])
        scores.masked_fill_(blocks > own, -torch.inf).masked_fill_(blocks == own, torch.inf)
        best = scores.argsort(descending=True, stable=True)[..., : indexer.topk_blocks]
        chosen[tokens] = -1
        chosen[tokens, :, : best.shape[-1]] = best.masked_fill(best > own, -1)


def attend(impl, layer, queries, kv_cache, output, **options):
    chosen = layer.topk_indices_buffer.view(-1, impl.num_kv_heads, impl.topk_blocks)
    queries = queries.unflatten(1, (impl.num_heads, -1))
    for tokens, block_table, length in _requests_of(layer.layer_name):
        keys, values = pages.read_rows(kv_cache.transpose(1, 2), block_table, length).chunk(2, -1)
        positions = torch.arange(length)
        visible = (chosen[tokens, ..., None] == positions // impl.block_size).any(2)
        visible &= positions <= positions[-len(visible) :, None, None]
        visible = visible.repeat_interleave(impl.num_heads // impl.num_kv_heads, dim=1)
        by_head = (each.transpose(0, 1) for each in (queries[tokens], keys, values, visible))
        attended = scaled_dot_product_attention(*by_head, scale=impl.scale, enable_gqa=True)
        output[tokens] = attended.transpose(0, 1).flatten(1)
    return output


def _requests_of(layer_name):
    """Yields each request's slice of the step's tokens, its block table and its length."""
    step = get_forward_context().attn_metadata
    if step is None:  # vLLM passes no metadata in a profiling run.
        return
    decode, prefill, start = step[layer_name].decode, step[layer_name].prefill, 0
    for batch in filter(None, (decode, prefill)):
        for row, length in enumerate(batch.seq_lens.tolist()):
            count = decode.decode_query_len if batch is decode else prefill.cu_seqlens_q.diff()[row]
            yield slice(start, start := start + int(count)), batch.block_table[row], length
