"""The Python face of the native store."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from ucm_adapt.errors import ConfigError
from ucm_adapt.log import logger
from ucm_adapt.store import _native, host_memory, mooncake, mounts
from ucm_adapt.store.memory import Memory
from ucm_adapt.store.options import StoreConfig
from ucm_adapt.store.policy_state import Keeper
from ucm_adapt.store.stats import StageStats
from ucm_adapt.store.task import Task

_LAST_SAVE_S = 0.5


class Partition(NamedTuple):
    """A block's address, less its 32-byte hash. The namespace has 16 bytes."""

    namespace: bytes
    group: int = 0
    shard: int = 0


class Use(NamedTuple):
    """When a run of a chain's blocks was used, and how far along the chain it starts.

    Eviction takes the oldest use first, and within one use the deepest block. So give every
    transfer of one request the same time.
    """

    time_ns: int
    depth: int = 0

    @classmethod
    def now(cls) -> Use:
        return cls(time.time_ns())


class State(enum.IntEnum):
    """The values are those of `ucm::Health::State`."""

    OK = 0
    FAILING = 1  # storage answers, but with errors
    STALLED = 2  # storage is given up for now: its work is dropped until probes succeed


class Health(NamedTuple):
    state: State
    detail: str


class Store:
    """Looks up, loads and dumps batches of blocks on its own threads.

    Use a store from one thread at a time, and not across a fork. Once it is open, only `close`
    waits. Timeouts are in seconds, and default to the configuration's. On a GPU, a transfer's
    copies follow the work that is already queued on the CUDA `stream` with that handle.
    """

    def __init__(
        self,
        config: StoreConfig,
        *,
        faults: _native.Faults | None = None,
        ranks: int = 1,
        hybrid: bool = False,
    ) -> None:
        """`ranks` is the number of processes on this host that have a store like this one.

        A `hybrid` model's hit needs a state, or blocks of several cache groups.
        """
        mounts.require_directories(config)
        if hybrid and config.uses_learned_policy and not config.is_shared:
            # Nothing asks for a state that has gone, so the policy would never see its mistakes.
            logger.warning(
                "cache_policy is lru: on a hybrid model, learned needs a stage after Cache"
            )
            config = dataclasses.replace(config, cache_policy="lru")
        self.config = config
        self.cache_bytes = host_memory.cache_bytes(config, ranks) if config.has_memory_tier else 0
        self.lent_bytes = host_memory.lent_bytes(config, ranks, self.cache_bytes)
        roots = [os.fsencode(root) for root in config.storage_backends]
        lessons = _native.Lessons() if config.uses_learned_policy else None
        try:
            agents = mooncake.connect(config, self.lent_bytes) if config.uses_mooncake else None
            self._native = _native.Store(config, roots, self.cache_bytes, faults, agents, lessons)
        except RuntimeError as error:
            raise ConfigError(
                f"cannot start the pipeline {config.store_pipeline}: {error}"
            ) from None
        self._keeper = Keeper(lessons, config.policy_state_root)
        weakref.finalize(self, self._keeper.close, 0)
        self._open: list[Task] = []
        self._prune_at = 0

    def prepare(self, memory: Memory) -> None:
        """Set up buffers now, not in the first transfer: pinning them stalls a GPU for a moment."""
        try:
            self._native.prepare(memory.native)
        except (MemoryError, RuntimeError) as error:
            raise ConfigError(
                f"cannot set up the store's buffers ({error}); "
                "lower cache_buffer_capacity_gb or io_buffer_mb"
            ) from None
        self._log_notices()

    def lookup(
        self,
        partitions: Partition | Sequence[Partition],
        hashes: Sequence[bytes],
        *,
        prefix: bool = False,
        timeout: float | None = None,
        tag: object = None,
        fresh: bool = False,
    ) -> Task:
        """Find the blocks that are in every partition. With `prefix`, stop at the first miss.

        A network mount remembers "not found" for a while. With `fresh`, its server is asked again.
        """
        if isinstance(partitions, Partition):
            partitions = [partitions]
        if timeout is None:
            timeout = self.config.lookup_timeout_ms / 1000
        task = self._native.lookup(partitions, hashes, prefix, timeout, fresh)
        return self._track(task, None, tag)

    def load(
        self,
        partition: Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        *,
        parts: range | None = None,
        stream: int = 0,
        use: Use | None = None,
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
            partition,
            hashes,
            memory.native,
            slots,
            use or Use.now(),
            seconds,
            memory.device.record_fence(stream),
            (parts.start, parts.stop),
        )
        self._keeper.begin(partition[0])
        return self._track(task, memory, tag)

    def dump(
        self,
        partition: Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        *,
        stream: int = 0,
        use: Use | None = None,
        timeout: float | None = None,
        tag: object = None,
    ) -> Task:
        """Store `slots[i]` as block `hashes[i]`. Leave the slots alone until they are released."""
        seconds = self._transfer_timeout(timeout)
        after = memory.device.record_fence(stream)
        task = self._native.dump(
            partition, hashes, memory.native, slots, use or Use.now(), seconds, after
        )
        self._keeper.begin(partition[0])
        return self._track(task, memory, tag)

    def touch(self, partition: Partition, hashes: Sequence[bytes], use: Use | None = None) -> None:
        """Record a use that moved no bytes, such as a hit in the engine's own cache."""
        self._native.touch(partition, hashes, use or Use.now())
        self._keeper.begin(partition[0])

    def prefetch(
        self,
        partition: Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        *,
        use: Use | None = None,
        tag: object = None,
    ) -> Task:
        """Load blocks of this memory's shape into the Cache stage alone."""
        seconds = self._transfer_timeout(None)
        task = self._native.prefetch(partition, hashes, memory.native, use or Use.now(), seconds)
        return self._track(task, memory, tag)

    def cache_changes(self) -> list[tuple[int, bytes, bool]]:
        """The group and hash of each block that has entered (True) or left the Cache stage."""
        return self._native.cache_changes()

    def clear_cache(self) -> None:
        self._native.clear_cache()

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

    def stats(self) -> dict[str, StageStats]:
        """For each stage, by its name in lower case. Any thread may ask, even after `close`."""
        return {stage: StageStats(*counts) for stage, counts in self._native.stats().items()}

    def close(self, drain: float | None = None) -> None:
        """Give unfinished tasks `drain` seconds, or their own deadlines, and cancel the rest."""
        self._log_notices()
        seconds = math.inf if drain is None else drain
        self._keeper.close(0)  # it writes while the tasks drain
        self._native.close(seconds)
        self._keeper.close(min(seconds, _LAST_SAVE_S))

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
