"""Turns each run of `compress_ratio` tokens into one entry, once the run's last token has come.

Until then, each token's values and scores wait in a cache of their own. That is a sliding window
in V4, and a ring in V4.1. Both functions return the entries, and the tokens that complete them.
"""

import torch

from vllm_on_cpu.compressed.arithmetic import linear, normed
from vllm_on_cpu.compressed.metadata import metadata_of


def compress_from_window(compressor, hidden, positions):
    """With `overlap`, an entry also draws on the run before its own, through other channels."""
    ratio, size = compressor.compress_ratio, compressor.head_dim
    cache, metadata = compressor.state_cache.kv_cache, metadata_of(compressor.state_cache)
    values, scores = linear(compressor.fused_wkv_wgate, hidden).chunk(2, dim=1)
    rows = torch.cat([values, scores + compressor.ape[positions % ratio]], dim=1).float()
    slots = metadata.slot_mapping[: len(rows)]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows

    entries, last_tokens = [], _last_tokens(positions, ratio)
    for row, tokens in metadata.requests():
        ends = positions[tokens][_last_tokens(positions[tokens], ratio)]
        drawn_on = ends[:, None] + torch.arange(1 - compressor.coff * ratio, 1)
        slots = metadata.slots(cache, row, drawn_on.clamp(min=0))
        states = (
            cache[slots // cache.shape[1], slots % cache.shape[1]].double().unflatten(2, (2, -1))
        )
        if compressor.overlap:
            states = torch.cat([states[:, :ratio, :, :size], states[:, ratio:, :, size:]], dim=1)
        values, scores = states.unbind(2)
        entries.append(_pooled(values, scores.masked_fill(drawn_on[..., None] < 0, -torch.inf)))
    return normed(torch.cat(entries), compressor.norm), last_tokens


def compress_from_ring(compressor, hidden, positions):
    """The ratio is 1, which needs no ring, or 2."""
    rows = linear(compressor.fused_wkv_wgate, hidden).float()
    last_tokens = _last_tokens(positions, compressor.compress_ratio)
    if compressor.state_cache is None:
        return normed(rows, compressor.norm), last_tokens

    metadata, previous = metadata_of(compressor.state_cache), rows.roll(1, dims=0)
    for row, tokens in metadata.requests():
        ring = compressor.state_cache.kv_cache[metadata.block_table[row, 0]]
        previous[tokens.start] = ring[(positions[tokens.start] - 1) % len(ring)]
        ring[positions[tokens][-len(ring) :] % len(ring)] = rows[tokens][-len(ring) :]
    values, scores = torch.stack([previous, rows], dim=1)[last_tokens].double().chunk(2, dim=2)
    return normed(_pooled(values, scores), compressor.norm), last_tokens


def _last_tokens(positions, ratio):
    return ((positions + 1) % ratio == 0).nonzero().flatten()


def _pooled(values, scores):
    return (values * scores.softmax(1)).sum(1)
