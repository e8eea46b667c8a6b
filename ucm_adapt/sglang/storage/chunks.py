"""Looks up, loads and saves pages that are stored in chunks.

A position is a page's index from the start of its request, and an object is given as the range of
its positions. A state is an object of one page: the last one that it has seen.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import not_

from ucm_adapt.sglang.storage.chunking import Chunking, Prompt
from ucm_adapt.sglang.storage.transfers import KV, Pool, Transfer, Transfers
from ucm_adapt.store import Chunk, ChunkPartition, Outcome, Use

# A transfer is made of batches, several of which run at once. So a transfer that is given up keeps
# an unbroken start, and one that is slow does not run into the deadline of a single task.
_BATCH_TOKENS = 1024
_BATCHES_AT_ONCE = 8


class Chunks:
    """The chunks of one namespace. Any of SGLang's storage threads may call this."""

    def __init__(
        self, transfers: Transfers, namespace: bytes, pools: Mapping[str, Pool], chunking: Chunking
    ) -> None:
        self.transfers = transfers
        self.namespace = namespace
        self.pools = pools
        self.chunking = chunking

    def find(
        self, pool: str, prompt: Prompt, start: int, end: int, *, for_save: bool = False
    ) -> int:
        """Returns where the pool's stored pages end that continue the prompt at `start`.

        The pages from `end` on are not needed, but an object that holds some of them also serves.
        So the answer can be beyond `end`. It is at or before `start` if nothing is stored there.
        """
        size, grain = self.chunking.chunk_pages, self.chunking.grain_pages
        first = self.chunking.chunk_start(start)
        limit = min(prompt.pages, self.chunking.chunk_start(end + size - 1))
        # The store's search goes by names alone, so `grain_pages` can stand for one block.
        grains, is_complete = self.transfers.lookup_prefix(
            self._partition(pool, prompt),
            prompt.hashes(range(first + grain, limit + 1, grain)),
            chunk_blocks=size // grain,
            first=first // grain,
            for_save=for_save,
        )
        found = first + grains * grain
        if found >= end or not is_complete:
            return found
        ends = range(max(found, start) + 1, min(found + grain, limit + 1))
        stubs = self.stored(pool, prompt, [range(found, each) for each in ends], for_save=for_save)
        return stubs[-1].stop if stubs else found

    def find_states(self, pool: str, prompt: Prompt, start: int, end: int) -> list[int]:
        """Returns where the last few states are stored, after `start` and at or before `end`.

        The search goes backwards in growing rounds, until one has found a state or time is up.
        """
        deadline = time.monotonic() + self.transfers.store.config.lookup_timeout_ms / 1000
        pages = self.chunking.chunk_pages
        while end > start and time.monotonic() < deadline:
            after = max(start, end - pages)
            candidates = self.possible_ends(prompt, after, end)
            if states := self.stored(pool, prompt, [range(each - 1, each) for each in candidates]):
                return [state.stop for state in states]
            end, pages = after, 2 * pages
        return []

    def stored(
        self, pool: str, prompt: Prompt, objects: Sequence[range], *, for_save: bool = False
    ) -> list[range]:
        """Returns those of the objects that are known to be stored."""
        outcomes = self._lookup(pool, prompt, objects, for_save)
        return list(compress(objects, (outcome is Outcome.OK for outcome in outcomes)))

    def lost(self, pool: str, prompt: Prompt, objects: Sequence[range]) -> list[range]:
        """Returns those of the objects that other servers are known to miss."""
        outcomes = self._lookup(pool, prompt, objects, for_save=True)
        return list(compress(objects, (outcome is Outcome.MISSING for outcome in outcomes)))

    def stored_names(self, pool: str, prompt: Prompt, chunks: Iterable[Chunk]) -> set[bytes]:
        """Returns the hashes of the chunks that are known to be stored. Each is asked for once."""
        distinct = {chunk.hash: chunk for chunk in chunks}
        outcomes = self.transfers.lookup(self._partition(pool, prompt), list(distinct.values()))
        return set(compress(distinct, (outcome is Outcome.OK for outcome in outcomes)))

    def refresh(self, pool: str, prompt: Prompt, chunks: Sequence[Chunk], use: Use) -> list[Chunk]:
        """Returns the chunks that other servers are known to miss, and touches the others."""
        partition = self._partition(pool, prompt)
        outcomes = self.transfers.lookup(partition, chunks, for_save=True)
        is_lost = [outcome is Outcome.MISSING for outcome in outcomes]
        self.transfers.touch(partition, list(compress(chunks, map(not_, is_lost))), use)
        return list(compress(chunks, is_lost))

    def touch(self, pool: str, prompt: Prompt, objects: Iterable[range], use: Use) -> None:
        """Records a use that moves no bytes."""
        chunks = [prompt.chunk(pages) for pages in objects]
        self.transfers.touch(self._partition(pool, prompt), chunks, use)

    def batches(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        batch: list[Chunk] = []
        pages = 0
        for chunk in chunks:
            batch.append(chunk)
            pages += chunk.blocks
            if pages * self.chunking.page_size >= _BATCH_TOKENS:
                yield batch
                batch, pages = [], 0
        if batch:
            yield batch

    def move(
        self,
        pool: str,
        prompt: Prompt,
        batches: Iterable[Sequence[Chunk]],
        slots_of: Callable[[range], Sequence[int]],
        use: Use,
        *,
        is_load: bool,
        is_abandoned: Callable[[], bool] = lambda: False,
    ) -> Generator[int, None, None]:
        """Loads or saves the batches in order, and ends at the first page that fails.

        After each batch, this yields how many more pages have been moved. The store may touch the
        host pool until the generator has ended or is closed.
        """
        memory, partition = self.pools[pool].memory, self._partition(pool, prompt)
        waiting = iter(batches)
        running: deque[Transfer] = deque()

        def start(batch: Sequence[Chunk]) -> Transfer:
            runs = (range(chunk.first, chunk.first + chunk.blocks) for chunk in batch)
            slots = [slot for pages in runs for slot in slots_of(pages)]
            return self.transfers.start(pool, memory, partition, batch, slots, use, is_load=is_load)

        try:
            while True:
                while len(running) < _BATCHES_AT_ONCE and (batch := next(waiting, None)):
                    running.append(start(batch))
                if not running:
                    return
                oldest = running.popleft()
                self.transfers.finish(oldest, is_abandoned)
                yield (moved := oldest.task.prefix())
                if moved < oldest.pages:
                    return
        finally:
            for transfer in running:
                transfer.task.cancel()
            for transfer in running:
                self.transfers.finish(transfer)

    def possible_ends(self, prompt: Prompt, after: int, end: int) -> list[int]:
        """Returns where a state or a window may end, after `after` and up to `end`, last first.

        Each is saved together with the tails that lead to it. So it lies within `grain_pages` of
        the start of a chunk or the end of a stored tail, and most positions need no lookup.
        """
        size, grain = self.chunking.chunk_pages, self.chunking.grain_pages
        if grain == 1:
            return list(range(end, after, -1))
        grains = range((after + 1) // grain * grain, end + 1, grain)
        tails = [range(each - each % size, each) for each in grains if each % size]
        anchors = [each for each in grains if each % size == 0]
        anchors += [tail.stop for tail in self.stored(KV, prompt, tails)]
        near = (each for anchor in anchors for each in range(anchor, anchor + grain))
        return sorted((each for each in near if after < each <= end), reverse=True)

    def _lookup(
        self, pool: str, prompt: Prompt, objects: Sequence[range], for_save: bool
    ) -> list[Outcome]:
        chunks = [prompt.chunk(pages) for pages in objects]
        return self.transfers.lookup(self._partition(pool, prompt), chunks, for_save=for_save)

    def _partition(self, pool: str, prompt: Prompt) -> ChunkPartition:
        group, shard = self.pools[pool].group, self.pools[pool].shard
        return ChunkPartition(self.namespace, group, shard, prompt.owner)
