"""Reads and writes the two kinds of page that hold fp8 values together with their scales."""

import torch

FP8 = torch.float8_e4m3fn
TILE = 128  # This many channels share a scale.
LATENT = 512  # `fp8_ds_mla` has no other size.
_ROTARY_START = LATENT + 4 * LATENT // TILE


def quantize(values):
    """Returns the values in fp8, and a power of two for each tile to multiply them by."""
    tiles = values.float().unflatten(-1, (-1, TILE))
    scales = (tiles.abs().amax(-1).clamp(min=1e-4) / torch.finfo(FP8).max).log2().ceil().exp2()
    return (tiles / scales[..., None]).flatten(-2).to(FP8), scales


def write_rows(cache, slots, rows):
    real, block_tokens = slots >= 0, cache.shape[1]
    cache[slots[real] // block_tokens, slots[real] % block_tokens] = rows[: len(slots)][real]


def read_rows(cache, block_table, length):
    return cache[block_table[: -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]


def write_index_keys(cache, slots, keys):
    for part, rows in zip(_index_parts(cache), quantize(keys), strict=True):
        write_rows(part, slots, rows.view(torch.uint8))


def read_index_keys(cache, block_table, length):
    return _dequantize(*(read_rows(part, block_table, length) for part in _index_parts(cache)))


def write_latents(cache, slots, latent, rotary):
    """In `fp8_ds_mla`, a row has the latent in fp8, its scales, and the rotary channels in bf16."""
    parts = [latent, rotary.flatten(1)]
    if cache.dtype == torch.uint8:
        parts = [part.view(torch.uint8) for part in (*quantize(latent), parts[1].bfloat16())]
    write_rows(cache, slots, torch.cat(parts, dim=-1))


def read_latents(cache, block_table, length):
    rows = read_rows(cache, block_table, length)
    if cache.dtype != torch.uint8:
        return rows
    values, scales, rotary = rows.tensor_split([LATENT, _ROTARY_START], dim=-1)
    return torch.cat([_dequantize(values, scales), rotary.view(torch.bfloat16)], dim=-1)


def _index_parts(cache):
    """Despite its shape, an indexer's page has all of its tokens' keys and then all the scales."""
    blocks, tokens, _ = cache.shape
    parts = cache.view(blocks, -1).tensor_split([tokens * TILE], dim=1)
    return [part.unflatten(1, (tokens, -1)) for part in parts]


def _dequantize(values, scales):
    return values.view(FP8).float() * scales.view(torch.float32).repeat_interleave(TILE, dim=-1)
