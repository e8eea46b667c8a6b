"""The index tensors of one step, which the host works out once for all layers.

Every size here follows from the requests' lengths, which the host knows. Only the choice of blocks
is made on the device, and the host never reads it back, so a step never waits for the device.

A block's *position* is its index in its request's block table: tokens 32 to 47 are at position 2
when a block has 16 tokens. A *retrieval* scores a request's blocks and chooses among them.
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

# These two limits bound the size of a step's temporary tensors, however large the batch is.
SUMMARISED_TOKENS_AT_ONCE = 1 << 14
SCORED_TOKENS_AT_ONCE = 1 << 18
# An attention kernel works in tiles of tokens, and can read block table entries up to the end of
# its last tile. The table's width is therefore rounded up to a multiple of this.
_TABLE_ALIGNMENT = 8


@dataclass
class RequestState:
    """What the selector remembers of a request from one step to the next."""

    summarised: int = 0  # How many of the request's first blocks have summaries.
    chosen: Tensor | None = None  # The chosen positions, ascending: [layers, kept blocks].
    chosen_at: int = 0  # The request's length, in tokens, when the positions were chosen.


class RetrievalRequest(NamedTuple):
    """A request whose blocks are chosen anew in this step."""

    blocks: int  # How many blocks the request has.
    row: int  # The request's row in the batch's block table.
    query: int  # The index of the request's token in the batch's query tensor.
    state: RequestState


class RetrievalBatch:
    """Requests whose blocks are scored together. Each is padded to the length of the longest."""

    def __init__(self, requests: Sequence[RetrievalRequest], budget: Budget, out: Tensor) -> None:
        """`requests` has the longest first. `out` is [layers, requests, kept blocks]."""
        self.chosen = out  # Each layer writes its chosen positions here.
        self.width = requests[0].blocks
        columns = [(r.row, r.query, r.blocks, budget.kept(r.blocks)) for r in requests]
        self.rows, self.queries, blocks, kept = _upload(columns, out.device).T
        positions = torch.arange(self.width, device=out.device)
        # [requests, width]: the positions past a request's last block.
        self.padding = positions >= blocks[:, None]
        # [requests, width]: the first and the latest blocks, which are always kept, and padding.
        latest = positions >= blocks[:, None] - budget.local_window_sz
        self.windows = latest | (positions < budget.init_window_sz)
        # [requests, kept blocks]: the columns of `out` that a shorter request does not fill.
        self.over_budget = positions[: out.shape[2]] >= kept[:, None]


class Step:
    """Says which blocks each layer has to summarise and score, and where it finds its choices.

    `positions` has one line for each layer, made of three sections:

    1. 0, 1, 2 and so on, for the requests that attend to all their blocks;
    2. the earlier choices of the requests that keep theirs;
    3. space for the new choices, which a layer fills through `RetrievalBatch.chosen`.

    `index` is [requests, width], and points into such a line. So `positions[layer].take(index)`
    gives the positions that each request attends to in that layer.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        requests: Mapping[str, RequestState],
        budget: Budget,
        block_tokens: int,
        layers: int,
        device: torch.device,
    ) -> None:
        """`requests` has the states of the rows that attend sparsely. They are updated in place."""
        self._budget, self._block_tokens, self._device = budget, block_tokens, device
        blocks = [-(-row.length // block_tokens) for row in rows]
        retrieving, earlier_choices = self._split_by_staleness(rows, requests, blocks)
        self.unsummarised = self._unsummarised(retrieving)

        kept = [
            budget.kept(count) if row.request in requests else count
            for row, count in zip(rows, blocks, strict=True)
        ]
        dropped = [(count - left) * block_tokens for count, left in zip(blocks, kept, strict=True)]
        self.longest = max(row.length - less for row, less in zip(rows, dropped, strict=True))

        columns = torch.arange(max(kept) + -max(kept) % _TABLE_ALIGNMENT, device=device)
        batches = list(self._batches(retrieving))
        batch_sizes = [len(batch) * budget.kept(batch[0].blocks) for batch in batches]
        new_choices = columns.new_zeros(layers, sum(batch_sizes))
        sections = [columns.expand(layers, -1), *earlier_choices.values(), new_choices]
        self.positions = torch.cat(sections, dim=1)

        # Where each row's positions start in a line. A dense row reads the first section.
        starts, end = [0] * len(rows), len(columns)
        for index in earlier_choices:
            starts[index] = end
            end += kept[index]
        self.retrievals = []
        for batch, size in zip(batches, batch_sizes, strict=True):
            out = self.positions[:, end : end + size].unflatten(1, (len(batch), -1))
            self.retrievals.append(RetrievalBatch(batch, budget, out))
            for request in batch:
                starts[request.row] = end
                end += out.shape[2]
        for row, start, count in zip(rows, starts, kept, strict=True):
            if row.request in requests:
                requests[row.request].chosen = self.positions[:, start : start + count]

        first, counts, dropped_tokens = _upload([starts, kept, dropped], device)
        # A row that is shorter than the table repeats its last block.
        self.index = first[:, None] + torch.minimum(columns, counts[:, None] - 1)
        self.dropped_tokens = dropped_tokens.int()

    def _split_by_staleness(
        self, rows: Sequence[Row], requests: Mapping[str, RequestState], blocks: Sequence[int]
    ) -> tuple[list[RetrievalRequest], dict[int, Tensor]]:
        """Returns the sparse rows that choose anew, and the other sparse rows' choices by row."""
        queries = itertools.accumulate((row.queries for row in rows), initial=0)
        retrieving, earlier_choices = [], {}
        for index, (row, query) in enumerate(zip(rows, queries, strict=False)):
            if (state := requests.get(row.request)) is None:
                continue
            if state.chosen is None or self._is_stale(state, row.length):
                retrieving.append(RetrievalRequest(blocks[index], index, query, state))
                state.chosen_at = row.length
            else:
                earlier_choices[index] = state.chosen
        return retrieving, earlier_choices

    def _is_stale(self, state: RequestState, length: int) -> bool:
        """A choice lasts for `retrieval_stride` tokens, or until a new block moves the window."""
        then, size = state.chosen_at, self._block_tokens
        in_new_block = (length - 1) // size != (then - 1) // size
        return in_new_block or length - then >= self._budget.retrieval_stride

    def _unsummarised(self, retrieving: Sequence[RetrievalRequest]) -> list[Tensor]:
        """Returns the blocks that lack summaries, in batches of [2, blocks]: rows and positions.

        A request's last block is still being filled, and is left out. Its first retrieval
        summarises all the others, whether their KV was computed, loaded or a local hit.
        """
        places = []
        for request in retrieving:
            full_blocks = request.blocks - 1
            places += [(request.row, at) for at in range(request.state.summarised, full_blocks)]
            request.state.summarised = full_blocks
        if not places:
            return []
        at_once = max(1, SUMMARISED_TOKENS_AT_ONCE // self._block_tokens)
        return list(_upload(places, self._device).T.split(at_once, dim=1))

    def _batches(
        self, retrieving: Sequence[RetrievalRequest]
    ) -> Iterator[Sequence[RetrievalRequest]]:
        """Batches the requests from the longest down, so that a batch needs little padding."""
        waiting = sorted(retrieving, key=lambda request: -request.blocks)
        while waiting:
            count = max(1, SCORED_TOKENS_AT_ONCE // (waiting[0].blocks * self._block_tokens))
            yield waiting[:count]
            waiting = waiting[count:]


def _upload(numbers: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Copies from pinned memory: a copy from pageable memory can wait for all queued kernels."""
    staged = torch.tensor(numbers, dtype=torch.int64, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)
