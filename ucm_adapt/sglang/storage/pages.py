"""Looks up, loads and saves HiCache's pages, for SGLang's three storage threads at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Metrics, Snapshot, StoreMeter
from ucm_adapt.metrics.accounting import TaskSummary, record_load, record_save, summarize
from ucm_adapt.store import Memory, Outcome, Partition, Store, Task, Use

KV = "kv"  # SGLang's name for the pool of attention KV, which every model has
_STOP_CHECK_S = 0.05


class Pool(NamedTuple):
    """One of HiCache's host pools, as the store sees it. Each page is one block of the store."""

    memory: Memory
    page_size: int  # in tokens, each of which has a host index
    group: int
    shard: int


class Pages:
    """Gives HiCache's blocking calls to the store, and counts them in the metrics.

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
    ) -> None:
        """`storage` is the store without its memory tier, if it has that tier and other stages."""
        self.store = store
        self._storage = storage or store
        self.namespace = namespace
        self.pools = pools
        self._rank = rank
        self._stopping = stopping
        # The lock guards the store and the metrics. It is never held while a task is awaited.
        self._lock = threading.Lock()
        self._metrics = Metrics()
        self._meter = StoreMeter(store, self._metrics)
        self._warn_of = {kind: ThrottledWarning() for kind in ("lookup", "load", "save")}

    def lookup(self, pool: str, keys: Sequence[str], *, prefix: bool) -> list[bool]:
        """Says which pages are stored. With `prefix`, all after the first miss count as missing."""
        with self._lock:
            task = self.store.lookup(self._partition(pool), _hashes(keys), prefix=prefix)
        found = self._await(task)
        failed = self._warn_of_failures("lookup", summarize(task), Outcome.MISSING)
        with self._lock:
            self._metrics.count_lookup(task.elapsed(), failed)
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
        task = self._submit(self.store.load, pool, keys, host_indices, prefix_keys)
        loaded = self._await(task)
        usable = sum(_up_to_first_miss(loaded))
        with self._lock:
            summary = record_load(self._metrics, task, self._page_bytes(pool))
            # Every rank loads for the same request, so only the first counts the request's hit.
            if self._rank == 0 and usable < len(keys):
                self._metrics.count_recompute(len(keys) - usable)
            if self._rank == 0 and pool == KV:
                page_size = self.pools[KV].page_size
                self._metrics.count_hit(usable * page_size, page_size)
        self._log_transfer("load", pool, summary)
        return loaded

    def save(
        self,
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str] = (),
    ) -> list[bool]:
        """Copies pages from the host pool into the store, and says which of them are stored."""
        task = self._submit(self.store.dump, pool, keys, host_indices, prefix_keys)
        saved = self._await(task)
        with self._lock:
            summary = record_save(self._metrics, task, self._page_bytes(pool))
        self._log_transfer("save", pool, summary)
        return saved

    def save_missing(self, pool: str, keys: Sequence[str], host_indices: Sequence[int]) -> None:
        """Saves again those of the pages that storage has lost.

        The lookup skips the memory tier, since other servers cannot read a page there.
        """
        with self._lock:
            task = self._storage.lookup(self._partition(pool), _hashes(keys))
        self._await(task)
        self._warn_of_failures("lookup", summarize(task), Outcome.MISSING)
        missing = [i for i, outcome in enumerate(task.outcomes()) if outcome is Outcome.MISSING]
        if missing:
            size = self.pools[pool].page_size
            indices = [index for i in missing for index in host_indices[i * size : (i + 1) * size]]
            self.save(pool, [keys[i] for i in missing], indices)

    def count_dropped(self, pages: int) -> None:
        """Accounts for a save that is not attempted, because too many others are waiting."""
        self._warn_of["save"](f"storage is slower than prefill: {pages} pages were not saved")
        with self._lock:
            self._metrics.count_dropped(pages)

    def count_prompt(self, tokens: int, local: int) -> None:
        """Counts a prompt of `tokens` tokens, of which SGLang's own cache has `local`."""
        if self._rank == 0:
            with self._lock:
                self._metrics.count_query(tokens, local, self.pools[KV].page_size)

    def move_to(self, namespace: bytes) -> None:
        """Switches to another namespace, and frees the memory tier of the old one's pages."""
        with self._lock:
            self.namespace = namespace
            if self.store.config.has_memory_tier:
                self.store.clear_cache()

    def take_snapshot(self) -> Snapshot | None:
        """Returns the metrics since the last call, if anything has happened."""
        with self._lock:
            self.store.finished()  # this call also logs the messages of the store's threads
            self._meter.read()
            return self._metrics.take()

    def close(self, drain: float) -> None:
        """Closes the store, after waiting up to `drain` seconds for its writes."""
        with self._lock:
            self.store.close(drain)

    def _partition(self, pool: str) -> Partition:
        return Partition(self.namespace, self.pools[pool].group, self.pools[pool].shard)

    def _submit(
        self,
        transfer: Callable[..., Task],
        pool: str,
        keys: Sequence[str],
        host_indices: Sequence[int],
        prefix_keys: Sequence[str],
    ) -> Task:
        slots = _slots(host_indices, self.pools[pool].page_size, len(keys))
        hashes, earlier = _hashes(keys), _hashes(prefix_keys if pool == KV else ())
        now = time.time_ns()
        with self._lock:
            partition = self._partition(pool)
            # SGLang loads and saves a prompt in batches. Eviction takes the oldest pages first, and
            # a page is useless without those before it, so each batch refreshes the earlier ones.
            if earlier:
                self.store.touch(partition, earlier, Use(now))
            memory = self.pools[pool].memory
            return transfer(partition, hashes, memory, slots, use=Use(now, len(prefix_keys)))

    def _await(self, task: Task) -> list[bool]:
        """Waits for a task, and says which of its pages succeeded.

        A flush joins SGLang's storage threads, and fails if one of them does not end. So the task
        is cancelled as soon as SGLang asks its threads to stop.
        """
        while not task.wait(_STOP_CHECK_S):
            if self._stopping():
                task.cancel()
        return [outcome is Outcome.OK for outcome in task.outcomes()]

    def _page_bytes(self, pool: str) -> int:
        return sum(self.pools[pool].memory.part_sizes)

    def _log_transfer(self, kind: str, pool: str, summary: TaskSummary) -> None:
        self._warn_of_failures(kind, summary)
        logger.debug("%s, pool: %s, rank: %d, %s", kind, pool, self._rank, summary)

    def _warn_of_failures(self, kind: str, summary: TaskSummary, *expected: Outcome) -> bool:
        """Warns of the pages that failed in a way not `expected`, and returns whether any did."""
        failures = summary.describe_failures(ignored=(Outcome.CANCELLED, *expected))
        if failures:
            cause = f": {summary.error}" if summary.error else ""
            self._warn_of[kind](f"a {kind} fell short ({failures} pages){cause}")
        return bool(failures)


def _hashes(keys: Sequence[str]) -> list[bytes]:
    return [bytes.fromhex(key) for key in keys]


def _up_to_first_miss(flags: list[bool]) -> list[bool]:
    """Clears every flag after the first false one."""
    run = flags.index(False) if False in flags else len(flags)
    return [True] * run + [False] * (len(flags) - run)


def _slots(host_indices: Sequence[int], page_size: int, pages: int) -> list[int]:
    """Returns the pages' slots in the pool: with pages of 2, `[6, 7, 0, 1]` gives `[3, 0]`."""
    firsts, lasts = host_indices[::page_size], host_indices[page_size - 1 :: page_size]
    if len(host_indices) != pages * page_size or any(
        first % page_size or last != first + page_size - 1
        for first, last in zip(firsts, lasts, strict=True)
    ):
        raise ValueError(
            f"{len(host_indices)} host rows are not {pages} whole pages of {page_size}"
        )
    return [first // page_size for first in firsts]
