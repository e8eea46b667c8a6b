"""Each token attends to its sliding window, and to the compressed entries before it.

A layer with an indexer attends only to the entries that the indexer chooses. In V4.1, later layers
reuse both the entries and that choice. `layer` is always one of vLLM's `DeepseekV4Attention`s.
"""

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context

from vllm_on_cpu.compressed import pages
from vllm_on_cpu.compressed.arithmetic import linear, normed, rotated
from vllm_on_cpu.compressed.compressors import compress_from_ring, compress_from_window
from vllm_on_cpu.compressed.metadata import metadata_of


def forward_v4(layer, hidden, positions):
    _write_window(layer, hidden, positions)
    if layer.compressor is None:
        return _attend(layer, hidden, positions, source=None)
    compressed = compress_from_window(layer.compressor, hidden, positions)
    pages.write_kv(layer.kv_cache, *_placed(layer, layer, *compressed, positions))
    if (indexer := layer.indexer) is not None:
        keys = compress_from_window(indexer.compressor, hidden, positions)
        _write_index_keys(layer, *keys, positions)
    return _attend(layer, hidden, positions, source=layer, is_indexed=indexer is not None)


def forward_v41(layer, hidden, positions):
    write_v41(layer, hidden, positions)
    source = get_forward_context().no_compile_layers.get(layer.compressed_cache_prefix)
    return _attend(layer, hidden, positions, source, is_indexed=True)


def write_v41(layer, hidden, positions):
    _write_window(layer, hidden, positions)
    if layer.compressor is not None:
        entries, last_tokens = compress_from_ring(layer.compressor, hidden, positions)
        pages.write_kv(layer.kv_cache, *_placed(layer, layer, entries, last_tokens, positions))
        keys = normed(linear(layer.indexer.wk, entries), layer.indexer.k_norm)
        _write_index_keys(layer, keys, last_tokens, positions)


def _write_window(layer, hidden, positions):
    kv = normed(linear(layer.fused_wqa_wkv, hidden)[:, layer.q_lora_rank :], layer.kv_norm)
    window = layer.swa_cache_layer
    slots = metadata_of(window).slot_mapping[: len(kv)]
    pages.write_kv(window.kv_cache, slots, rotated(kv, layer.rotary_emb, positions))


def _write_index_keys(layer, keys, last_tokens, positions):
    cache = layer.indexer.k_cache
    pages.write_index_keys(cache.kv_cache, *_placed(layer, cache, keys, last_tokens, positions))


def _placed(layer, cache, entries, last_tokens, positions):
    """The entries' slots, and the entries as rotated for the first of their tokens."""
    ratio = layer.compress_ratio
    slots = metadata_of(cache).slot_mapping[last_tokens] // ratio
    return slots, rotated(entries, layer.rotary_emb, positions[last_tokens] + 1 - ratio)


def _attend(layer, hidden, positions, source, is_indexed=False):
    """`source` is the layer whose compressed entries this one reads, if it reads any."""
    latent = normed(linear(layer.fused_wqa_wkv, hidden)[:, : layer.q_lora_rank], layer.q_norm)
    queries = normed(linear(layer.wq_b, latent).unflatten(1, (-1, layer.head_dim)))
    queries = rotated(queries, layer.rotary_emb, positions) * layer.scale
    if layer.indexer is not None:
        _choose_entries(layer, hidden, latent, positions)

    output = torch.zeros_like(queries)
    for row, tokens in metadata_of(layer.swa_cache_layer).requests():
        kv, visible = _window(layer, row, positions[tokens])
        if source is not None:
            slots, complete = _entries(source, layer.compress_ratio, row, positions[tokens])
            if is_indexed:
                chosen = layer.topk_indices_buffer[tokens, :, None]
                complete &= (chosen == torch.arange(len(slots))).any(1)
            kv = torch.cat([kv, pages.read_kv(source.kv_cache, slots)])
            visible = torch.cat([visible, complete], dim=1)
        scores = (queries[tokens] @ kv.T).masked_fill(~visible[:, None], -torch.inf)
        output[tokens] = scores.softmax(-1) @ kv

    output = rotated(output, layer.rotary_emb, positions, direction=-1)
    groups = output.reshape(len(output), layer.n_local_groups, -1)
    down = layer.wo_a.weight.double().view(layer.n_local_groups, layer.o_lora_rank, -1)
    projected = linear(layer.wo_b, torch.einsum("tgc,grc->tgr", groups, down).flatten(1))
    return tensor_model_parallel_all_reduce(projected.to(hidden.dtype))


def _window(layer, row, positions):
    """The KV of a request's window, and which of it each of the step's tokens sees."""
    cache, metadata = layer.swa_cache_layer.kv_cache, metadata_of(layer.swa_cache_layer)
    floor = 0 if metadata.replay_start is None else int(metadata.replay_start[row])
    positions = positions[0] + torch.arange(len(positions))  # A draft's rejected rows have none.
    first = max(int(positions[0]) + 1 - layer.window_size, floor)
    held = torch.arange(first, int(positions[-1]) + 1)
    distances = positions[:, None] - held
    visible = (distances >= 0) & (distances < layer.window_size)
    return pages.read_kv(cache, metadata.slots(cache, row, held)), visible


def _entries(cache, ratio, row, positions):
    """The slots of a request's entries, and which of them are complete for each token."""
    entries = torch.arange((int(positions[-1]) + 1) // ratio)
    complete = entries < (positions[:, None] + 1) // ratio
    return metadata_of(cache).slots(cache.kv_cache, row, entries), complete


def _choose_entries(layer, hidden, latent, positions):
    indexer, cache = layer.indexer, layer.indexer.k_cache
    queries = linear(indexer.wq_b, latent).unflatten(1, (-1, indexer.head_dim))
    queries = rotated(queries, layer.rotary_emb, positions)
    weights = linear(indexer.weights_proj, hidden)[..., None]
    for row, tokens in metadata_of(cache).requests():
        slots, complete = _entries(cache, layer.compress_ratio, row, positions[tokens])
        scores = (queries[tokens] @ pages.read_index_keys(cache.kv_cache, slots).T).relu()
        scores = (scores * weights[tokens]).sum(1).masked_fill(~complete, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : indexer.topk_tokens]
        layer.topk_indices_buffer[tokens] = -1
        layer.topk_indices_buffer[tokens, : best.shape[1]] = best.int()
