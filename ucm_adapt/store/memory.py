"""The caller's KV memory, described so that the store can copy blocks to and from it."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucm_adapt.store import _native
from ucm_adapt.store.device import Device


class Fragment(NamedTuple):
    """`size` bytes of every slot; those of slot i start at `address + i * stride`."""

    address: int
    size: int
    stride: int


class Memory:
    """Equal slots, in host memory unless a device is given, each of which holds one block.

    A block has parts, typically layers, and a part has fragments of any sizes. `owner` is
    whatever keeps the addresses valid; it is held until no copy can touch them. `element_size`
    only guides compression.
    """

    def __init__(
        self,
        parts: Sequence[Sequence[Fragment]],
        slots: int,
        owner: object,
        device: Device | None = None,
        element_size: int = 2,
    ) -> None:
        self.device = device or Device.host()
        self.native = _native.Memory(parts, slots, owner, self.device.native, element_size)
        self.slots = slots
        self.part_sizes = tuple(sum(fragment.size for fragment in part) for part in parts)

    @classmethod
    def from_buffer(cls, buffer: Any, part_sizes: Sequence[int], element_size: int = 2) -> Memory:
        """Slots that lie back to back in a writable buffer, such as a bytearray or an array."""
        size, slot_size = memoryview(buffer).nbytes, sum(part_sizes)
        if min(part_sizes, default=0) <= 0 or size == 0 or size % slot_size:
            raise ValueError(f"{size} bytes do not divide into slots of parts {list(part_sizes)}")
        view = (ctypes.c_char * size).from_buffer(buffer)  # also stops the buffer from resizing
        starts = itertools.accumulate(part_sizes, initial=ctypes.addressof(view))
        parts = [[Fragment(at, n, slot_size)] for at, n in zip(starts, part_sizes, strict=False)]
        return cls(parts, size // slot_size, view, element_size=element_size)
