"""Reads from a `KVCacheSpec` the shape of the bytes that one layer holds for one block."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import MambaSpec

from ucm_adapt.compat.matrix import flag
from ucm_adapt.vllm.startup.support import refusal
from ucm_adapt.vllm.transfer.layout import Page, StatePage

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec


def page(spec: KVCacheSpec) -> Page | StatePage:
    """Describes the page of an attention layer or of a recurrent one."""
    return _state_page(spec) if is_state(spec) else _attention_page(spec)


def is_state(spec: KVCacheSpec) -> bool:
    """Whether the layer keeps a recurrent state in place of keys and values."""
    return isinstance(spec, MambaSpec)


def _state_page(spec: MambaSpec) -> StatePage:
    tensors = list(zip(spec.shapes, spec.dtypes, strict=True))
    contents = " and ".join(f"{dtype} {tuple(shape)}" for shape, dtype in tensors)
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
    return StatePage(
        tokens=spec.block_size,
        contents=contents.replace("torch.", ""),
        size=size,
        padded_size=spec.page_size_bytes,
        used_padding=spec.page_size_bytes - size if flag("vllm", "pads_state_views") else 0,
    )


def _attention_page(spec: AttentionSpec) -> Page:
    size, entries = _size(spec), _entries(spec)
    if not 0 < entries <= spec.block_size or spec.block_size % entries:
        raise refusal(f"a model that keeps {entries} entries for {spec.block_size} tokens")
    return Page(
        heads=spec.num_kv_heads,
        tokens=spec.block_size,
        size=size,
        tokens_per_entry=spec.block_size // entries,
        head_slots=_head_slots(spec),
        used_padding=spec.page_size_bytes - size if _may_use_padding(spec) else 0,
    )


def _size(spec: AttentionSpec) -> int:
    """The bytes of the page without its padding, but with any scales."""
    if not flag("vllm", "has_num_head_slots"):
        # In these releases, `real_page_size_bytes` leaves out per-token scales.
        return int(spec.unpadded_page_size_bytes)
    return int(spec.real_page_size_bytes)


def _entries(spec: AttentionSpec) -> int:
    """How many entries a page has for each head. vLLM calls them states."""
    if flag("vllm", "has_tokens_per_state"):
        return int(spec.num_states)
    return int(spec.storage_block_size)


def _head_slots(spec: AttentionSpec) -> int | None:
    if flag("vllm", "has_num_head_slots"):
        slots: int | None = spec.num_head_slots
        return slots
    return 2 * spec.num_kv_heads if spec.kv_quant_mode.is_nvfp4 else None  # K and V lie apart.


def _may_use_padding(spec: AttentionSpec) -> bool:
    """Whether vLLM can spread the page's kernel blocks evenly over the padded page.

    It then gives a connector a view that looks as if they lay back to back. These are the pages for
    which `AttentionGroup.map_kv_cache_to_kernel_blocks` can do so.
    """
    return (
        flag("vllm", "spreads_kernel_blocks")
        and spec.num_heads == 1
        and (spec.tokens_per_state > 1 or not spec.uses_slot_mapping)
    )
