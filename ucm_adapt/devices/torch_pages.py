"""Turns the store's addresses back into tensors, and moves many pages by one indexed copy."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import torch

# With shorter rows, their indices would be a large part of the traffic.
_SHORTEST_ROW = 256
_WORD = 4  # bytes that an indexed copy moves at a time, where they are aligned


class Storages:
    """The memory behind some tensors, as bytes. It keeps that memory alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        by_start: dict[int, torch.Tensor] = {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
            if start not in by_start or len(by_start[start]) < storage.nbytes():
                flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
                by_start[start] = flat.set_(storage)
        self._starts = sorted(by_start)
        self._bytes = [by_start[start] for start in self._starts]
        self.device: torch.device = self._bytes[0].device

    def copy(
        self, to_engine: bool, addresses: Sequence[int], size: int, staged: torch.Tensor
    ) -> None:
        """Between `size` bytes at each of the rising `addresses`, and `staged`, back to back."""
        first = 0
        while first < len(addresses):
            start, flat = self._holding(addresses[first], size)
            end = bisect.bisect_right(addresses, start + len(flat) - size, first)
            offsets = [address - start for address in addresses[first:end]]
            _copy_pages(to_engine, flat, offsets, size, staged[first * size : end * size])
            first = end

    def _holding(self, address: int, size: int) -> tuple[int, torch.Tensor]:
        # Storages can overlap, so the nearest one is not always the one.
        for index in reversed(range(bisect.bisect_right(self._starts, address))):
            if address + size <= self._starts[index] + len(self._bytes[index]):
                return self._starts[index], self._bytes[index]
        raise ValueError(f"{size} bytes at {address:#x} are in none of the device's tensors")


def _copy_pages(
    to_engine: bool, flat: torch.Tensor, offsets: Sequence[int], size: int, staged: torch.Tensor
) -> None:
    """Pages of 8 KiB that start at multiples of 4 KiB are pairs of rows, in rows of 4 KiB."""
    first = offsets[0]
    row = math.gcd(size, *(offset - first for offset in offsets))
    if len(offsets) == 1 or row < min(size, _SHORTEST_ROW):
        for offset, page in zip(offsets, staged.split(size), strict=True):
            pair = flat[offset : offset + size], page
            target, source = pair if to_engine else pair[::-1]
            target.copy_(source)
        return

    rows, staged = flat[first : offsets[-1] + size].view(-1, row), staged.view(-1, row)
    if math.gcd(row, first, staged.storage_offset(), _WORD) == _WORD:
        rows, staged = rows.view(torch.int32), staged.view(torch.int32)
    index = torch.tensor([(offset - first) // row for offset in offsets], device="cpu")
    if size > row:
        index = (index[:, None] + torch.arange(size // row, device="cpu")).flatten()
    index = index.to(flat.device, non_blocking=True)
    if to_engine:
        rows.index_copy_(0, index, staged)
    else:
        torch.index_select(rows, 0, index, out=staged)
