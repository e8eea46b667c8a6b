"""Finds, loads and saves HiCache's pages, for SGLang's three storage threads at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Metrics, Snapshot, StoreMeter
from ucm_adapt.metrics.accounting import TaskSummary, record_load, record_save, summarize
from ucm_adapt.store import Memory, Outcome, Partition, Store, Task, Use

KV = "kv"
_STOP_CHECK_S = 0.05


class Pool(NamedTuple):
    """One of HiCache's host pools. A page is a block of the store."""

    memory: Memory
    rows: int  # of a page: SGLang names a page by the indices of them all
    group: int
    shard: int


class Pages:
    """Keys are SGLang's page hashes, and `before` those of the prompt's earlier pages, if known.

    Each call blocks until its deadline at most, or until `stopping` holds. When it returns, the
    store has let go of the pool's memory.
    """

    def __init__(
        self,
        store: Store,
        namespace: bytes,
        pools: Mapping[str, Pool],
        rank: int,
        stopping: Callable[[], bool],
        shared: Store | None = None,
    ) -> None:
        """`shared` is the store without its Cache stage, if it has that and others."""
        self.store = store
        self._shared = shared or store
        self.namespace = namespace
        self.pools = pools
        self._rank = rank
        self._stopping = stopping
        self._lock = threading.Lock()  # over the store and the metrics; never held while waiting
        self._metrics = Metrics()
        self._meter = StoreMeter(store, self._metrics)
        self._warn_of = {kind: ThrottledWarning() for kind in ("lookup", "load", "save")}

    def find(self, pool: str, keys: Sequence[str], *, prefix: bool) -> list[bool]:
        """With `prefix`, whatever follows the first miss counts as missing."""
        with self._lock:
            task = self.store.lookup(self._partition(pool), _hashes(keys), prefix=prefix)
        found = self._await(task)
        failed = self._warn_of_failures("lookup", summarize(task), Outcome.MISSING)
        with self._lock:
            self._metrics.count_lookup(task.elapsed(), failed)
        return _leading(found) if prefix else found

    def find_ends(self, pool: str, keys: Sequence[str], needed: int | None) -> list[bool]:
        """For a pool of which a hit needs its last `needed` pages, or with None every page."""
        if needed is None or needed >= len(keys):
            return self.find(pool, keys, prefix=needed is None)
        # The lookup may be late, so the pages of the longest hit come first.
        return self.find(pool, keys[::-1], prefix=False)[::-1]

    def load(
        self, pool: str, keys: Sequence[str], rows: Sequence[int], before: Sequence[str] = ()
    ) -> list[bool]:
        task = self._begin(self.store.load, pool, keys, rows, before)
        loaded = self._await(task)
        usable = sum(_leading(loaded))
        with self._lock:
            summary = record_load(self._metrics, task, self._page_bytes(pool))
            if self._rank == 0 and usable < len(keys):
                self._metrics.count_recompute(len(keys) - usable)
            if self._rank == 0 and pool == KV:
                self._metrics.count_hit(usable * self.pools[KV].rows, self.pools[KV].rows)
        self._log_transfer("load", pool, summary)
        return loaded

    def save(
        self, pool: str, keys: Sequence[str], rows: Sequence[int], before: Sequence[str] = ()
    ) -> list[bool]:
        task = self._begin(self.store.dump, pool, keys, rows, before)
        saved = self._await(task)
        with self._lock:
            summary = record_save(self._metrics, task, self._page_bytes(pool))
        self._log_transfer("save", pool, summary)
        return saved

    def save_lost(self, pool: str, keys: Sequence[str], rows: Sequence[int]) -> None:
        """Of pages that were saved before, save those that other servers would not find."""
        with self._lock:
            task = self._shared.lookup(self._partition(pool), _hashes(keys))
        self._await(task)
        self._warn_of_failures("lookup", summarize(task), Outcome.MISSING)
        lost = [at for at, outcome in enumerate(task.outcomes()) if outcome is Outcome.MISSING]
        if lost:
            size = self.pools[pool].rows
            theirs = [row for at in lost for row in rows[at * size : (at + 1) * size]]
            self.save(pool, [keys[at] for at in lost], theirs)

    def drop(self, pages: int) -> None:
        """Account for a save that is not even tried."""
        self._warn_of["save"](f"storage is slower than prefill: {pages} pages were not saved")
        with self._lock:
            self._metrics.count_dropped(pages)

    def count_prompt(self, tokens: int, local: int) -> None:
        if self._rank == 0:
            with self._lock:
                self._metrics.count_query(tokens, local, self.pools[KV].rows)

    def move_to(self, namespace: bytes) -> None:
        with self._lock:
            self.namespace = namespace
            if self.store.config.has_memory_tier:
                self.store.clear_cache()

    def take_snapshot(self) -> Snapshot | None:
        with self._lock:
            self.store.finished()  # which logs what the store's threads have to say
            self._meter.read()
            return self._metrics.take()

    def close(self, drain: float) -> None:
        with self._lock:
            self.store.close(drain)

    def _partition(self, pool: str) -> Partition:
        return Partition(self.namespace, self.pools[pool].group, self.pools[pool].shard)

    def _begin(
        self,
        transfer: Callable[..., Task],
        pool: str,
        keys: Sequence[str],
        rows: Sequence[int],
        before: Sequence[str],
    ) -> Task:
        slots = _slots(rows, self.pools[pool].rows, len(keys))
        hashes, earlier = _hashes(keys), _hashes(before if pool == KV else ())
        now = time.time_ns()
        with self._lock:
            partition = self._partition(pool)
            # A prompt comes in pieces. Were its start left older, eviction would take that first.
            if earlier:
                self.store.touch(partition, earlier, Use(now))
            memory = self.pools[pool].memory
            return transfer(partition, hashes, memory, slots, use=Use(now, len(before)))

    def _await(self, task: Task) -> list[bool]:
        """SGLang joins its threads when it flushes, and fails if one is still in here."""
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


def _leading(flags: list[bool]) -> list[bool]:
    run = flags.index(False) if False in flags else len(flags)
    return [True] * run + [False] * (len(flags) - run)


def _slots(rows: Sequence[int], per_page: int, pages: int) -> list[int]:
    firsts, lasts = rows[::per_page], rows[per_page - 1 :: per_page]
    if len(rows) != pages * per_page or any(
        first % per_page or last != first + per_page - 1
        for first, last in zip(firsts, lasts, strict=True)
    ):
        raise ValueError(f"{len(rows)} host rows are not {pages} whole pages of {per_page}")
    return [first // per_page for first in firsts]
