"""Looks up, loads and saves pages that are stored one by one, under SGLang's own page hashes.

That is how a server saves if it cannot form chunks, and how format 1 holds every page.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence

from ucm_adapt.metrics import Snapshot
from ucm_adapt.sglang.storage.transfers import KV, AnyPartition, Objects, Pool, Transfers
from ucm_adapt.store import Chunk, ChunkPartition, Outcome, Partition, Store, Task, Use

__all__ = ["KV", "SLOW_STORAGE", "Pages", "Pool"]

SLOW_STORAGE = "storage is slower than prefill"


class Pages:
    """The single pages of one namespace.

    The arguments have SGLang's meanings. `keys` are page hashes, and `prefix_keys` are the hashes
    of the prompt's earlier pages, if they are known. `host_indices` are the places of the pages'
    tokens in the host pool: with pages of 4 tokens, `[8, 9, 10, 11]` is the pool's third page.

    A call blocks until its task's deadline at most, or until `stopping` returns true. Once the call
    has returned, the store no longer touches the pool's memory.
    """

    def __init__(
        self,
        store: Store,
        namespace: bytes,
        pools: Mapping[str, Pool],
        rank: int,
        stopping: Callable[[], bool],
        storage: Store | None = None,
        owner: bytes | None = None,
    ) -> None:
        """With an `owner` tag the pages are in format 2, and without one in format 1.

        `storage` is the store without its memory tier, if it has that tier and other stages.
        """
        self.store = store
        self.transfers = Transfers(store, rank, stopping, storage)
        self.namespace = namespace
        self.pools = pools
        self._owner = owner

    def beside(self, namespace: bytes, pools: Mapping[str, Pool], owner: bytes | None) -> Pages:
        """Returns other pages of the same store, which count in the same metrics."""
        other = copy.copy(self)
        other.namespace, other.pools, other._owner = namespace, pools, owner
        return other

    def lookup(self, pool: str, keys: Sequence[str], *, prefix: bool) -> list[bool]:
        """Says which pages are stored. With `prefix`, all after the first miss count as missing."""
        outcomes = self.transfers.lookup(self._partition(pool), self._objects(keys), prefix=prefix)
        found = [outcome is Outcome.OK for outcome in outcomes]
        return _up_to_first_miss(found) if prefix else found

    def lookup_extra_pool(self, pool: str, keys: Sequence[str], needed: int | None) -> list[bool]:
        """Says which pages are stored in a pool other than KV, such as that of Mamba states.

        A hit needs the last `needed` of its pages in this pool, or all of them if `needed` is None.
        """
        if needed is None or needed >= len(keys):
            return self.lookup(pool, keys, prefix=needed is None)
        # A lookup that passes its deadline keeps what it has found by then. So the last pages,
        # which give the longest hit, are asked for first.
        return self.lookup(pool, keys[::-1], prefix=False)[::-1]

    def load(
        self,
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str] = (),
    ) -> list[bool]:
        """Copies pages from the store into the host pool, and says which of them arrived."""
        task = self._transfer(pool, keys, host_indices, prefix_keys, is_load=True)
        usable = task.prefix()
        if usable < len(keys):
            self.transfers.count_recompute(len(keys) - usable)
        if pool == KV:
            self.transfers.count_hit(usable, self.pools[KV].page_size)
        return [outcome is Outcome.OK for outcome in task.outcomes()]

    def save(
        self,
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str] = (),
    ) -> list[bool]:
        """Copies pages from the host pool into the store, and says which of them are stored."""
        if not self.pools[pool].is_writer:
            return [True] * len(keys)
        task = self._transfer(pool, keys, host_indices, prefix_keys, is_load=False)
        return [outcome is Outcome.OK for outcome in task.outcomes()]

    def count_dropped(self, pages: int) -> None:
        """Accounts for a save that is not attempted, because too many others are waiting."""
        self.transfers.count_dropped(pages, SLOW_STORAGE)

    def count_prompt(self, tokens: int, local: int) -> None:
        """Counts a prompt of `tokens` tokens, of which SGLang's own cache has `local`."""
        self.transfers.count_prompt(tokens, local, self.pools[KV].page_size)

    def move_to(self, namespace: bytes) -> None:
        """Switches to another namespace, and frees the memory tier of the old one's pages."""
        self.namespace = namespace
        self.transfers.clear_memory_tier()

    def take_snapshot(self) -> Snapshot | None:
        """Returns the metrics since the last call, if anything has happened."""
        return self.transfers.take_snapshot()

    def close(self, drain: float) -> None:
        """Closes the store, after waiting up to `drain` seconds for its writes."""
        self.transfers.close(drain)

    def _partition(self, pool: str) -> AnyPartition:
        place = self.namespace, self.pools[pool].group, self.pools[pool].shard
        return Partition(*place) if self._owner is None else ChunkPartition(*place, self._owner)

    def _objects(self, keys: Sequence[str]) -> Objects:
        hashes = [bytes.fromhex(key) for key in keys]
        # A load has to name the position that the save did, and SGLang tells us that of neither.
        return hashes if self._owner is None else [Chunk(each, 0, 1) for each in hashes]

    def _transfer(
        self,
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str],
        *,
        is_load: bool,
    ) -> Task:
        memory, partition = self.pools[pool].memory, self._partition(pool)
        slots = self.pools[pool].slots(host_indices, len(keys))
        now = time.time_ns()
        # SGLang loads and saves a prompt in batches. Eviction takes the oldest pages first, and
        # a page is useless without those before it, so each batch refreshes the earlier ones.
        if pool == KV:
            self.transfers.touch(partition, self._objects(prefix_keys), Use(now))
        use = Use(now, len(prefix_keys))
        transfer = self.transfers.start(
            pool, memory, partition, self._objects(keys), slots, use, is_load=is_load
        )
        self.transfers.finish(transfer)
        return transfer.task


def _up_to_first_miss(flags: list[bool]) -> list[bool]:
    """Clears every flag after the first false one."""
    run = flags.index(False) if False in flags else len(flags)
    return [True] * run + [False] * (len(flags) - run)
