"""The packed pages. Each has the values of all its entries first, and then all their scales.

A slot counts entries from the start of the pool. A negative slot is not written.
"""

import torch

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448
_ROTARY, _TILE = 64, 64
_KV_BYTES, _INDEX_KEY_BYTES = 576, 128  # without the scales


def write_kv(cache, slots, kv):
    """An entry has 448 values in fp8, 64 rotary ones in bf16, and an exponent for each tile."""
    tiles, exponents = _quantized(kv[:, :-_ROTARY].unflatten(1, (-1, _TILE)))
    values = torch.cat([_bytes(tiles.flatten(1)), _bytes(kv[:, -_ROTARY:].bfloat16())], dim=1)
    scales = torch.nn.functional.pad(exponents.flatten(1) + 127, (0, 1)).to(torch.uint8)
    _write(cache, slots, values, scales)


def read_kv(cache, slots):
    values, scales = _read(cache, slots, _KV_BYTES)
    plain, rotary = (each.contiguous() for each in values.tensor_split([-2 * _ROTARY], dim=1))
    tiles = plain.view(FP8).double().unflatten(1, (-1, _TILE))
    tiles *= (scales[:, :-1, None].double() - 127).exp2()
    return torch.cat([tiles.flatten(1), rotary.view(torch.bfloat16).double()], dim=1)


def write_index_keys(cache, slots, keys):
    """An entry has 128 values in fp8, and a scale in float32."""
    values, exponents = _quantized(keys)
    _write(cache, slots, _bytes(values), _bytes(exponents.exp2().float()))


def read_index_keys(cache, slots):
    values, scales = _read(cache, slots, _INDEX_KEY_BYTES)
    return values.view(FP8).double() * scales.view(torch.float32)


def _quantized(values):
    exponents = (values.abs().amax(-1, keepdim=True).clamp(min=1e-4) / _FP8_MAX).log2().ceil()
    return (values / exponents.exp2()).float().to(FP8), exponents


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def _parts(cache, value_bytes):
    """The values and the scales of a `[blocks, entries, bytes]` cache, each in that shape too."""
    blocks, entries, _ = cache.shape
    parts = cache.view(blocks, -1).tensor_split([entries * value_bytes], dim=1)
    return [part.unflatten(1, (entries, -1)) for part in parts]


def _write(cache, slots, values, scales):
    real, entries = slots >= 0, cache.shape[1]
    for part, rows in zip(_parts(cache, values.shape[1]), (values, scales), strict=True):
        part[slots[real] // entries, slots[real] % entries] = rows[real]


def _read(cache, slots, value_bytes):
    entries = cache.shape[1]
    return [part[slots // entries, slots % entries] for part in _parts(cache, value_bytes)]
