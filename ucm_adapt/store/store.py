"""The Python face of the native store."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from ucm_adapt.log import logger
from ucm_adapt.store import _native, mounts
from ucm_adapt.store.config import StoreConfig
from ucm_adapt.store.memory import Memory
from ucm_adapt.store.task import Task


class Partition(NamedTuple):
    """A block's address, less its 32-byte hash. The namespace has 16 bytes."""

    namespace: bytes
    group: int = 0
    shard: int = 0


class State(enum.IntEnum):
    """The values are those of `ucm::Health::State`."""

    OK = 0
    FAILING = 1  # storage answers, but with errors
    STALLED = 2  # storage does not answer; new work is dropped until it does


class Health(NamedTuple):
    state: State
    detail: str


class Store:
    """Looks up, loads and dumps batches of blocks on its own threads.

    Use a store from one thread at a time, and not across a fork. Once it is open, only `close`
    waits. Timeouts are in seconds, and default to the configuration's. On a GPU, a transfer's
    copies follow the work that is already queued on the CUDA `stream` with that handle.
    """

    def __init__(self, config: StoreConfig, *, faults: _native.Faults | None = None) -> None:
        mounts.require_directories(config)
        health = config.store_health
        self.config = config
        self._native = _native.Store(
            roots=[os.fsencode(root) for root in config.storage_backends],
            direct_io=config.io_direct,
            transfer_threads=config.posix_data_trans_concurrency,
            lookup_threads=config.posix_lookup_concurrency,
            max_queued_blocks=config.max_queued_blocks,
            buffer_bytes=config.io_buffer_mb << 20,
            probe_interval_ms=math.ceil(health.health_check_interval_s * 1000) * health.enabled,
            probe_timeout_ms=math.ceil(health.health_check_timeout_s * 1000),
            faults=faults,
        )
        self._open: list[Task] = []
        self._prune_at = 0

    def prepare(self, memory: Memory) -> None:
        """Set up buffers now, not in the first transfer: pinning them stalls a GPU for a moment."""
        self._native.prepare(memory.native)

    def lookup(
        self,
        partitions: Partition | Sequence[Partition],
        hashes: Sequence[bytes],
        *,
        prefix: bool = False,
        timeout: float | None = None,
        tag: object = None,
    ) -> Task:
        """Find the blocks that are in every partition. With `prefix`, stop at the first miss."""
        if isinstance(partitions, Partition):
            partitions = [partitions]
        if timeout is None:
            timeout = self.config.lookup_timeout_ms / 1000
        return self._track(self._native.lookup(partitions, hashes, prefix, timeout), None, tag)

    def load(
        self,
        partition: Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        *,
        parts: range | None = None,
        stream: int = 0,
        timeout: float | None = None,
        tag: object = None,
    ) -> Task:
        """Copy block `hashes[i]`, once verified, to `slots[i]`: all of it, or a range of parts."""
        if parts is None:
            parts = range(len(memory.part_sizes))
        if parts.step != 1 or min(parts.start, parts.stop) < 0:
            raise ValueError(f"expected a run of consecutive parts, not {parts}")
        seconds = self._transfer_timeout(timeout)
        task = self._native.load(
            partition, hashes, memory.native, slots, parts.start, parts.stop, seconds, stream
        )
        return self._track(task, memory, tag)

    def dump(
        self,
        partition: Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        *,
        stream: int = 0,
        timeout: float | None = None,
        tag: object = None,
    ) -> Task:
        """Store `slots[i]` as block `hashes[i]`. Leave the slots alone until they are released."""
        seconds = self._transfer_timeout(timeout)
        task = self._native.dump(partition, hashes, memory.native, slots, seconds, stream)
        return self._track(task, memory, tag)

    def finished(self) -> list[Task]:
        """The tasks with a `tag` that are done. Each is returned once."""
        self._log_notices()
        done: list[Task] = []
        tasks, self._open = self._open, []
        for task in tasks:
            (done if task.done() else self._open).append(task)
        return [task for task in done if task.tag is not None]

    def health(self) -> Health:
        state, detail = self._native.health()
        return Health(State(state), detail)

    def close(self, drain: float | None = None) -> None:
        """Give unfinished tasks `drain` seconds, or their own deadlines, and cancel the rest."""
        self._log_notices()
        self._native.close(math.inf if drain is None else drain)

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transfer_timeout(self, timeout: float | None) -> float:
        return self.config.timeout_ms / 1000 if timeout is None else timeout

    def _track(self, native: _native.Task, memory: Memory | None, tag: object) -> Task:
        """Hold the task, and so its memory, even if the caller forgets both."""
        self._log_notices()
        if len(self._open) >= self._prune_at:
            self._open = [t for t in self._open if t.tag is not None or not t.done()]
            self._prune_at = 2 * len(self._open) + 16
        self._open.append(Task(native, memory, tag))
        return self._open[-1]

    def _log_notices(self) -> None:
        for notice in self._native.take_notices():
            logger.warning("%s", notice)
