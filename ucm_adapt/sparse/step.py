"""A step's bookkeeping, worked out once on the host for all layers.

Every size comes from the requests' lengths, which the host knows. Only *which* blocks are chosen
lives on the device, and it is never read back.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ucm_adapt.sparse.config import Budget
from ucm_adapt.sparse.method import Row

# These two bound the temporary memory, whatever the batch.
SUMMARISED_TOKENS_AT_ONCE = 1 << 14
SCORED_TOKENS_AT_ONCE = 1 << 18
# A kernel can read a table up to the end of its last tile of tokens.
_TABLE_ALIGNMENT = 8


@dataclass
class Progress:
    """A request's state between its steps."""

    summarised: int = 0  # leading blocks
    chosen: Tensor | None = None  # [layers, kept], positions in ascending order
    chosen_at: int = 0  # its length then


class Due(NamedTuple):
    """A request that chooses afresh in this step."""

    blocks: int
    row: int
    query: int
    progress: Progress


class Retrieval:
    """Requests that are scored together, padded to the longest."""

    def __init__(self, due: Sequence[Due], budget: Budget, out: Tensor) -> None:
        self.chosen = out  # [layers, requests, kept], which the layers fill
        self.width = due[0].blocks
        columns = [(each.row, each.query, each.blocks, budget.kept(each.blocks)) for each in due]
        self.rows, self.queries, blocks, kept = _upload(columns, out.device).T
        positions = torch.arange(self.width, device=out.device)
        self.absent = positions >= blocks[:, None]
        latest = positions >= blocks[:, None] - budget.local_window_sz
        self.windows = latest | (positions < budget.init_window_sz)
        self.over_budget = positions[: out.shape[2]] >= kept[:, None]


class Step:
    def __init__(
        self,
        rows: Sequence[Row],
        requests: Mapping[str, Progress],
        budget: Budget,
        block_tokens: int,
        layers: int,
        device: torch.device,
    ) -> None:
        """`requests` has the progress of the rows that are narrowed, and is brought up to date."""
        self._budget, self._block_tokens, self._device = budget, block_tokens, device
        blocks = [-(-row.length // block_tokens) for row in rows]
        queries = itertools.accumulate((row.queries for row in rows), initial=0)
        due, held = [], {}
        for index, (row, query) in enumerate(zip(rows, queries, strict=False)):
            if (progress := requests.get(row.request)) is None:
                continue
            if progress.chosen is None or self._is_stale(progress, row.length):
                due.append(Due(blocks[index], index, query, progress))
                progress.chosen_at = row.length
            else:
                held[index] = progress.chosen
        self.unsummarised = self._unsummarised(due)

        kept = [
            budget.kept(count) if row.request in requests else count
            for row, count in zip(rows, blocks, strict=True)
        ]
        dropped = [(count - left) * block_tokens for count, left in zip(blocks, kept, strict=True)]
        self.longest = max(row.length - less for row, less in zip(rows, dropped, strict=True))

        # One line for each layer: every position, for exact rows; the choices that are held;
        # and room for the new ones. `index` finds each row's blocks in a line.
        columns = torch.arange(max(kept) + -max(kept) % _TABLE_ALIGNMENT, device=device)
        batches = list(self._batches(due))
        room = [len(batch) * budget.kept(batch[0].blocks) for batch in batches]
        pieces = [columns.expand(layers, -1), *held.values(), columns.new_zeros(layers, sum(room))]
        self.positions = torch.cat(pieces, dim=1)
        starts, end = [0] * len(rows), len(columns)
        for index in held:
            starts[index], end = end, end + kept[index]
        self.retrievals = []
        for batch, size in zip(batches, room, strict=True):
            out = self.positions[:, end : end + size].unflatten(1, (len(batch), -1))
            self.retrievals.append(Retrieval(batch, budget, out))
            for each in batch:
                starts[each.row], end = end, end + out.shape[2]
        for row, start, count in zip(rows, starts, kept, strict=True):
            if row.request in requests:
                requests[row.request].chosen = self.positions[:, start : start + count]

        first, counts, less = _upload([starts, kept, dropped], device)
        self.index = first[:, None] + torch.minimum(columns, counts[:, None] - 1)
        self.dropped_tokens = less.int()

    def _is_stale(self, progress: Progress, length: int) -> bool:
        """A new block moves the latest window, so it brings a new choice too."""
        then, size = progress.chosen_at, self._block_tokens
        in_new_block = (length - 1) // size != (then - 1) // size
        return in_new_block or length - then >= self._budget.retrieval_stride

    def _unsummarised(self, due: Sequence[Due]) -> list[Tensor]:
        """Rows and positions of whole blocks, in batches.

        A request's first choice covers all of its blocks, wherever their KV came from.
        """
        places = []
        for each in due:
            places += [(each.row, at) for at in range(each.progress.summarised, each.blocks - 1)]
            each.progress.summarised = each.blocks - 1
        at_once = max(1, SUMMARISED_TOKENS_AT_ONCE // self._block_tokens)
        return list(_upload(places, self._device).T.split(at_once, dim=1)) if places else []

    def _batches(self, due: Sequence[Due]) -> Iterator[Sequence[Due]]:
        waiting = sorted(due, key=lambda each: -each.blocks)
        while waiting:
            count = max(1, SCORED_TOKENS_AT_ONCE // (waiting[0].blocks * self._block_tokens))
            yield waiting[:count]
            waiting = waiting[count:]


def _upload(numbers: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """From pageable memory, the copy could wait for all that the device has queued."""
    staged = torch.tensor(numbers, dtype=torch.int64, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)
