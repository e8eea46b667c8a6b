"""The caller's KV memory, described so that the store can copy blocks to and from it."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucm_adapt.store import _native
from ucm_adapt.store.device import Device


class Fragment(NamedTuple):
    """A contiguous piece of every slot. Slot i has `size` bytes at `address + i * stride`."""

    address: int
    size: int
    stride: int


class Memory:
    """An array of equal slots, each of which holds one block. A slot is an engine's block id.

    A block consists of parts, typically one for each layer, and a part consists of fragments of any
    sizes. A layer that keeps K and V in two tensors is one part with two fragments.

    `owner` is any object that keeps the addresses valid, such as the tensors. It is referenced
    until no copy can touch them. The memory is on the host unless `device` says otherwise.
    `element_size` is the size of the KV's data type in bytes, and only guides compression.

    The keywords are for chunks. `chunk_blocks` is the most blocks that a chunk has. Each chunk's
    header records `block_tokens` (0 if unknown) and `layout`, which is JSON text that describes the
    order of a block's bytes, or is empty if that order is opaque.
    """

    def __init__(
        self,
        parts: Sequence[Sequence[Fragment]],
        slots: int,
        owner: object,
        device: Device | None = None,
        element_size: int = 2,
        *,
        chunk_blocks: int = 1,
        block_tokens: int = 0,
        layout: str = "",
    ) -> None:
        if chunk_blocks < 1 or block_tokens < 0:
            raise ValueError(
                "expected chunk_blocks of 1 or more and block_tokens of 0 or more, "
                f"not {chunk_blocks} and {block_tokens}"
            )
        self.device = device or Device.host()
        self.native = _native.Memory(
            parts,
            slots,
            owner,
            self.device.native,
            element_size,
            chunk_blocks,
            block_tokens,
            layout,
        )
        self.chunk_blocks = chunk_blocks
        self.slots = slots
        self.part_sizes = tuple(sum(fragment.size for fragment in part) for part in parts)

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        part_sizes: Sequence[int],
        element_size: int = 2,
        *,
        chunk_blocks: int = 1,
        block_tokens: int = 0,
        layout: str = "",
    ) -> Memory:
        """Describe slots that lie back to back in a writable buffer, such as a `bytearray`.

        A buffer of 900 bytes with `part_sizes=[100, 200]` has three slots.
        """
        size, slot_size = memoryview(buffer).nbytes, sum(part_sizes)
        if min(part_sizes, default=0) <= 0 or size == 0 or size % slot_size:
            raise ValueError(f"{size} bytes do not divide into slots of parts {list(part_sizes)}")
        # The view gives the address, and stops the buffer from being resized while it exists.
        view = (ctypes.c_char * size).from_buffer(buffer)
        starts = itertools.accumulate(part_sizes, initial=ctypes.addressof(view))
        parts = [[Fragment(at, n, slot_size)] for at, n in zip(starts, part_sizes, strict=False)]
        return cls(
            parts,
            size // slot_size,
            view,
            element_size=element_size,
            chunk_blocks=chunk_blocks,
            block_tokens=block_tokens,
            layout=layout,
        )
