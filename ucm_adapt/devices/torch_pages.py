"""Maps the store's raw addresses back to tensors, and moves many pages in one indexed copy."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import torch

# Each row needs an 8-byte index, so with shorter rows the indices would be much of the traffic.
_MIN_ROW_BYTES = 256
# Aligned rows are copied as int32, which moves four bytes for each element in place of one.
_WORD = 4


class Storages:
    """The `torch.UntypedStorage`s behind some tensors, as byte tensors that keep them alive."""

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
        """Copy between `staged` and pages of `size` bytes at the `addresses`, which must rise.

        In `staged`, the pages lie back to back.
        """
        first = 0
        while first < len(addresses):
            start, flat = self._storage_at(addresses[first], size)
            end = bisect.bisect_right(addresses, start + len(flat) - size, first)
            offsets = [address - start for address in addresses[first:end]]
            _copy_pages(to_engine, flat, offsets, size, staged[first * size : end * size])
            first = end

    def _storage_at(self, address: int, size: int) -> tuple[int, torch.Tensor]:
        """The start and the bytes of a storage that holds the whole page."""
        # Storages can overlap, so the one that starts nearest below the page may end too soon.
        for index in reversed(range(bisect.bisect_right(self._starts, address))):
            if address + size <= self._starts[index] + len(self._bytes[index]):
                return self._starts[index], self._bytes[index]
        raise ValueError(f"{size} bytes at {address:#x} are in none of the device's tensors")


def _copy_pages(
    to_engine: bool, flat: torch.Tensor, offsets: Sequence[int], size: int, staged: torch.Tensor
) -> None:
    """Copy between `staged` and the pages at `offsets` in the byte tensor `flat`.

    An indexed copy moves rows of a matrix, so `flat` is viewed as the longest rows that tile every
    page. Pages of 8 KiB at offsets 0 and 12 KiB give rows of 4 KiB, and the indices 0, 1, 3 and 4.
    If the rows would be too short, each page is copied on its own.
    """
    first = offsets[0]
    row = math.gcd(size, *(offset - first for offset in offsets))
    if len(offsets) == 1 or row < min(size, _MIN_ROW_BYTES):
        for offset, page in zip(offsets, staged.split(size), strict=True):
            if to_engine:
                flat[offset : offset + size].copy_(page)
            else:
                page.copy_(flat[offset : offset + size])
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
