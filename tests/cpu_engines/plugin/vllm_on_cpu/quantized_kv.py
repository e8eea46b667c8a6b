"""Attention over quantised KV in plain torch, in the pages that vLLM's own backends declare.

Under nvfp4, a number has four bits, and every 16 share an 8-bit scale. A page has all its keys,
then their scales, then all its values and their scales, although its shape shows none of that.
Under the types for each token and head, every key and every value is followed by a float32 scale.
"""

import functools
import sys
from typing import ClassVar
from unittest import mock

import torch

from vllm_on_cpu.attention import FP8, Attention, TorchBackend

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NUMBERS = torch.cat([MAGNITUDES, -MAGNITUDES])  # By code.
GROUP = 16


@functools.cache
def _flashinfer_backend():
    """vLLM's class, whose module cannot be imported without FlashInfer's GPU kernels."""
    missing = ["flashinfer", *(f"flashinfer.{each}" for each in ("decode", "prefill", "utils"))]
    sys.modules.update(dict.fromkeys(missing, mock.MagicMock(__spec__=None)))
    try:
        from vllm.v1.attention.backends.flashinfer import FlashInferBackend
    finally:
        for name in missing:
            del sys.modules[name]
    return FlashInferBackend


def _triton_backend():
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    return TritonAttentionBackend


def _pack(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _unpack(packed):
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).long()


class QuantizedAttention(Attention):
    """A subclass has `quantize` and `dequantize`, and `parts`, which gives views of the keys, their
    scales, the values and their scales. Each view is [blocks, heads, tokens, bytes]."""

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        block_tokens, real = kv_cache.shape[2], slot_mapping >= 0
        slots = slot_mapping[real]
        new = [part for rows in (key, value) for part in self.quantize(rows[: len(real)][real])]
        for part, rows in zip(self.parts(kv_cache), new, strict=True):
            part[slots // block_tokens, :, slots % block_tokens] = rows.view(torch.uint8)

    def _attend(self, query, kv_cache, block_table, length, *args):
        blocks = block_table[: -(-length // kv_cache.shape[2])].long()
        parts = [part[blocks].contiguous() for part in self.parts(kv_cache)]
        plain = torch.cat([self.dequantize(*parts[:2]), self.dequantize(*parts[2:])], dim=-1)
        return super()._attend(query, plain.to(query), torch.arange(len(blocks)), length, *args)


class NVFP4Attention(QuantizedAttention):
    def quantize(self, rows):
        groups = rows.float().unflatten(-1, (-1, GROUP))
        scales = (groups.abs().amax(-1, keepdim=True) / MAGNITUDES[-1]).clamp(min=2**-9).to(FP8)
        codes = ((groups / scales.float())[..., None] - NUMBERS).abs().argmin(-1)
        return _pack(codes.flatten(-2)), scales.squeeze(-1)

    def dequantize(self, packed, scales):
        groups = NUMBERS[_unpack(packed)].unflatten(-1, (-1, GROUP))
        return (groups * scales.view(FP8).float()[..., None]).flatten(-2)

    def parts(self, kv_cache):
        blocks, _, tokens, _ = kv_cache.shape
        pages = kv_cache.as_strided((blocks, kv_cache[0].numel()), (kv_cache.stride(0), 1))
        widths = 2 * [self.head_size // 2, self.head_size // GROUP]
        parts = pages.split([self.num_kv_heads * tokens * width for width in widths], dim=1)
        return [part.unflatten(1, (self.num_kv_heads, tokens, -1)) for part in parts]


class PerTokenAttention(QuantizedAttention):
    """Its int4 is symmetric. Triton's kernels also rotate the channels, and keep a zero point."""

    @property
    def element(self):
        return self.kv_cache_dtype.removesuffix("_per_token_head")

    def quantize(self, rows):
        largest = {"int4": 7, "int8": 127, "fp8": torch.finfo(FP8).max}[self.element]
        scales = (rows.float().abs().amax(-1, keepdim=True) / largest).clamp(min=1e-6)
        scaled = (rows / scales).clamp(-largest, largest)
        if self.element == "int4":
            return _pack(scaled.round().long() + 8), scales
        return scaled.to(FP8) if self.element == "fp8" else scaled.round().to(torch.int8), scales

    def dequantize(self, data, scales):
        if self.element == "int4":
            numbers = _unpack(data) - 8
        else:
            numbers = data.view(FP8 if self.element == "fp8" else torch.int8)
        return numbers.float() * scales.view(torch.float32)

    def parts(self, kv_cache):
        return kv_cache.view(torch.uint8).split(2 * [kv_cache.shape[-1] // 2 - 4, 4], dim=-1)


class QuantizedBackend(TorchBackend):
    """Leaves a page's shape to `real_backend`, which older releases ask in another way."""

    @classmethod
    def customize_spec(cls, spec):
        return cls.real_backend().customize_spec(spec)

    @classmethod
    def get_kv_cache_shape(cls, *args, **kwargs):
        return cls.real_backend().get_kv_cache_shape(*args, **kwargs)


class NVFP4Backend(QuantizedBackend):
    supported_kv_cache_dtypes: ClassVar = ["nvfp4", "nvfp4_4over6"]
    real_backend = staticmethod(_flashinfer_backend)

    @staticmethod
    def get_impl_cls():
        return NVFP4Attention


class PerTokenBackend(QuantizedBackend):
    supported_kv_cache_dtypes: ClassVar = [f"{t}_per_token_head" for t in ("int4", "int8", "fp8")]
    real_backend = staticmethod(_triton_backend)

    @staticmethod
    def get_impl_cls():
        return PerTokenAttention
