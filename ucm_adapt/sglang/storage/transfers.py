"""Makes the store's calls for SGLang's three storage threads at once, and accounts for them."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ucm_adapt.log import ThrottledWarning, logger
from ucm_adapt.metrics import Metrics, Snapshot, StoreMeter
from ucm_adapt.metrics.accounting import TaskSummary, record_load, record_save, summarize
from ucm_adapt.store import Chunk, ChunkPartition, Memory, Outcome, Partition, Store, Task, Use

KV = "kv"  # SGLang's name for the pool of attention KV, which every model has
_STOP_CHECK_S = 0.05

AnyPartition: TypeAlias = Partition | ChunkPartition
Objects: TypeAlias = Sequence[bytes] | Sequence[Chunk]  # as format 1 names them, or format 2


class Kind(enum.Enum):
    """What a hit needs of a pool."""

    PAGES = enum.auto()  # every page, as of attention KV or an indexer's keys
    WINDOW = enum.auto()  # its last few pages
    STATE = enum.auto()  # the one state that was taken where it ends


class Pool(NamedTuple):
    """One of HiCache's host pools, as the store sees it. Each page is one block of the store."""

    memory: Memory
    page_size: int  # in tokens, each of which has a host index
    group: int
    shard: int
    is_writer: bool = True  # Of the ranks that hold the same shard, only one saves it.

    def slots(self, host_indices: Sequence[int], pages: int) -> list[int]:
        """Returns the pages' slots: with pages of 2 tokens, `[6, 7, 0, 1]` gives `[3, 0]`."""
        size = self.page_size
        firsts, lasts = host_indices[::size], host_indices[size - 1 :: size]
        if len(host_indices) != pages * size or any(
            first % size or last != first + size - 1
            for first, last in zip(firsts, lasts, strict=True)
        ):
            raise ValueError(f"{len(host_indices)} host rows are not {pages} whole pages of {size}")
        return [first // size for first in firsts]


class Transfer(NamedTuple):
    """A load or a save that has started."""

    task: Task
    is_load: bool
    pool: str
    page_bytes: int
    pages: int


def _never() -> bool:
    return False


class Transfers:
    """Owns a rank's use of its store. Every count that it takes or gives is of SGLang's pages.

    A call waits until its task's deadline at most, or until `stopping` returns true.
    """

    def __init__(
        self, store: Store, rank: int, stopping: Callable[[], bool], storage: Store | None = None
    ) -> None:
        """`storage` is the store without its memory tier, if it has that tier and other stages."""
        self.store = store
        self._storage = storage or store
        self._rank = rank
        self._stopping = stopping
        # The lock guards the store and the metrics. It is never held while a task is awaited.
        self._lock = threading.Lock()
        self._metrics = Metrics()
        self._meter = StoreMeter(store, self._metrics)
        self._warn_of = {kind: ThrottledWarning() for kind in ("lookup", "load", "save")}

    def lookup(
        self,
        partition: AnyPartition,
        objects: Objects,
        *,
        prefix: bool = False,
        for_save: bool = False,
    ) -> list[Outcome]:
        """Returns an outcome for each object.

        A lookup `for_save` asks what other servers would find, so it skips the memory tier. No
        request waits for it, so it is left out of the metrics.
        """
        if not objects:
            return []
        with self._lock:
            store = self._storage if for_save else self.store
            task = store.lookup(partition, objects, prefix=prefix)
        self._finish_lookup(task, for_save)
        return task.outcomes()

    def lookup_prefix(
        self,
        partition: ChunkPartition,
        hashes: Sequence[bytes],
        *,
        chunk_blocks: int,
        first: int,
        for_save: bool = False,
    ) -> tuple[int, bool]:
        """Returns the answer of `Store.lookup_prefix`, and whether the search ran to its end."""
        if not hashes:
            return 0, True
        with self._lock:
            store = self._storage if for_save else self.store
            task = store.lookup_prefix(partition, hashes, chunk_blocks=chunk_blocks, first=first)
        self._finish_lookup(task, for_save)
        return task.prefix(), task.counts().keys() <= {Outcome.OK, Outcome.MISSING}

    def touch(self, partition: AnyPartition, objects: Objects, use: Use) -> None:
        if objects:
            with self._lock:
                self.store.touch(partition, objects, use)

    def start(
        self,
        pool: str,
        memory: Memory,
        partition: AnyPartition,
        objects: Objects,
        slots: Sequence[int],
        use: Use,
        *,
        is_load: bool,
    ) -> Transfer:
        """Starts a load or a save, which may touch the slots until it is passed to `finish`."""
        with self._lock:
            submit = self.store.load if is_load else self.store.dump
            task = submit(partition, objects, memory, slots, use=use)
        return Transfer(task, is_load, pool, sum(memory.part_sizes), len(slots))

    def finish(self, transfer: Transfer, is_abandoned: Callable[[], bool] = _never) -> None:
        """Waits for a transfer, or cancels it once `is_abandoned`, and then counts and logs it."""
        self._await(transfer.task, is_abandoned)
        kind, record = ("load", record_load) if transfer.is_load else ("save", record_save)
        with self._lock:
            summary = record(self._metrics, transfer.task, transfer.page_bytes)
        self._warn_of_failures(kind, summary)
        logger.debug("%s, pool: %s, rank: %d, %s", kind, transfer.pool, self._rank, summary)

    def count_prompt(self, tokens: int, local: int, page_size: int) -> None:
        """Counts a prompt. All ranks serve it, so only the first counts it, and its hit."""
        if self._rank == 0:
            with self._lock:
                self._metrics.count_query(tokens, local, page_size)

    def count_hit(self, pages: int, page_size: int) -> None:
        if self._rank == 0:
            with self._lock:
                self._metrics.count_hit(pages * page_size, page_size)

    def count_recompute(self, pages: int) -> None:
        """Counts a load that fell short by `pages`."""
        if self._rank == 0:
            with self._lock:
                self._metrics.count_recompute(pages)

    def count_dropped(self, pages: int, cause: str) -> None:
        """Accounts for pages whose save is not attempted."""
        self._warn_of["save"](f"{cause}: {pages} pages were not saved")
        with self._lock:
            self._metrics.count_dropped(pages)

    def take_snapshot(self) -> Snapshot | None:
        """Returns the metrics since the last call, if anything has happened."""
        with self._lock:
            self.store.finished()  # this call also logs the messages of the store's threads
            self._meter.read()
            return self._metrics.take()

    def clear_memory_tier(self) -> None:
        with self._lock:
            if self.store.config.has_memory_tier:
                self.store.clear_cache()

    def close(self, drain: float) -> None:
        with self._lock:
            self.store.close(drain)

    def _await(self, task: Task, is_abandoned: Callable[[], bool] = _never) -> None:
        """A flush joins SGLang's storage threads, and fails if one of them does not end.

        So the task is cancelled as soon as SGLang asks its threads to stop.
        """
        while not task.wait(_STOP_CHECK_S):
            if self._stopping() or is_abandoned():
                task.cancel()

    def _finish_lookup(self, task: Task, for_save: bool) -> None:
        self._await(task)
        failed = self._warn_of_failures("lookup", summarize(task), Outcome.MISSING)
        if not for_save:
            with self._lock:
                self._metrics.count_lookup(task.elapsed(), failed)

    def _warn_of_failures(self, kind: str, summary: TaskSummary, *expected: Outcome) -> bool:
        """Warns of what failed in a way not `expected`, and returns whether anything did."""
        failures = summary.describe_failures(ignored=(Outcome.CANCELLED, *expected))
        if failures:
            unit = "" if kind == "lookup" else " pages"  # a lookup's outcomes may be of chunks
            cause = f": {summary.error}" if summary.error else ""
            self._warn_of[kind](f"a {kind} fell short ({failures}{unit}){cause}")
        return bool(failures)
