"""`Store`, which wraps the native store, and the types of its arguments and results."""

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
from ucm_adapt.store.address import Chunk, ChunkPartition, Partition
from ucm_adapt.store.collector_log import CollectorLog
from ucm_adapt.store.memory import Memory
from ucm_adapt.store.options import StoreConfig
from ucm_adapt.store.policy_state import PolicyStateFile
from ucm_adapt.store.stats import CollectorStats, StageStats
from ucm_adapt.store.task import Task

# The longest that `close` waits for the last save of the policy state.
_LAST_SAVE_S = 0.5


class Use(NamedTuple):
    """When a batch of blocks was used, and the index of its first block in their chain.

    Eviction removes the blocks of the oldest use first. Within one use it removes the deepest block
    first, since a block is useless without those before it. So give all the transfers of a request
    the same time: if it loads 10 blocks with `Use(t)`, it saves the next ones with `Use(t, 10)`.
    A `Chunk` has its own position, so `depth` is ignored for it.
    """

    time_ns: int
    depth: int = 0

    @classmethod
    def now(cls) -> Use:
        return cls(time.time_ns())


class State(enum.IntEnum):
    """The state of a store's storage. The values are those of the C++ `ucm::Health::State`."""

    OK = 0
    FAILING = 1  # Storage answers, but with errors.
    STALLED = 2  # The circuit breaker is open: work for storage is dropped until a probe succeeds.


class Health(NamedTuple):
    """The state of a store's storage, with the cause in `detail` if the state is not `OK`."""

    state: State
    detail: str


class Store:
    """Looks up, loads and dumps batches of blocks on its own threads.

    Use a store from one thread at a time, and not across a fork. Once the store is open, no method
    but `close` waits for storage: a lookup or a transfer returns a `Task` at once.

    With a `ChunkPartition`, `hashes` has a `Chunk` for each stored object. With a `Partition`, it
    has a hash for each block. Either way a transfer has one slot and one outcome for each block.

    Timeouts are in seconds, and default to those of the configuration. On a GPU, `stream` is the
    handle of a CUDA stream, and a transfer's copies wait for the work that is already queued on it.
    A task that is given a `tag` is also returned by `finished`.
    """

    def __init__(
        self,
        config: StoreConfig,
        *,
        faults: _native.Faults | None = None,
        ranks: int = 1,
        hybrid: bool = False,
    ) -> None:
        """Open the store. Raises `ConfigError` if a directory is missing or a stage cannot start.

        `ranks` is the number of processes on this host that open such a store, and so divide its
        memory. `hybrid` says that a hit needs a recurrent state, or blocks of several cache groups.
        """
        mounts.require_directories(config)
        if hybrid and config.uses_learned_policy and not config.is_shared:
            # The policy learns from loads of blocks that it has evicted. With no stage behind the
            # memory tier, an evicted state ends the hit and is never loaded, so the policy would
            # not see its mistakes.
            logger.warning(
                "cache_policy is lru: on a hybrid model, learned needs a stage after Cache"
            )
            config = dataclasses.replace(config, cache_policy="lru")
        self.config = config
        self.cache_bytes = host_memory.cache_bytes(config, ranks) if config.has_memory_tier else 0
        self.lent_bytes = host_memory.lent_bytes(config, ranks, self.cache_bytes)
        roots = [os.fsencode(root) for root in config.storage_backends]
        policy_state = _native.PolicyState() if config.uses_learned_policy else None
        try:
            agents = mooncake.connect(config, self.lent_bytes) if config.uses_mooncake else None
            self._native = _native.Store(
                config, roots, self.cache_bytes, faults, agents, policy_state
            )
        except RuntimeError as error:
            raise ConfigError(
                f"cannot start the pipeline {config.store_pipeline}: {error}"
            ) from None
        self._policy_file = PolicyStateFile(policy_state, config.policy_state_root)
        weakref.finalize(self, self._policy_file.close, 0)
        self._collector = counters = self._native.collector_counters()
        self._collector_log = CollectorLog(config, lambda: CollectorStats(*counters.read()))
        weakref.finalize(self, self._collector_log.close)
        self._tasks: list[Task] = []
        self._prune_at = 0  # The length of `_tasks` at which `_track` next drops finished tasks.

    def prepare(self, memory: Memory) -> None:
        """Allocate the buffers for this memory's blocks now, and not in the first transfer.

        Call this at start-up, because pinning the buffers stalls a GPU for a moment.
        """
        try:
            self._native.prepare(memory.native)
        except (MemoryError, RuntimeError) as error:
            raise ConfigError(
                f"cannot set up the store's buffers ({error}); "
                "lower cache_buffer_capacity_gb or io_buffer_mb"
            ) from None
        self._log_notices()

    def resume_policy(self, namespace: bytes, format_1: bytes | None = None) -> None:
        """Keep what the cache policy learns in this format-2 namespace. Only the first call counts.

        If nothing is kept there yet, the policy goes on from the format-1 namespace `format_1`.
        Call this before the first transfer, whose own namespace is otherwise used.
        """
        self._policy_file.start(ChunkPartition(namespace), format_1)

    def lookup(
        self,
        partitions: Partition | ChunkPartition | Sequence[Partition] | Sequence[ChunkPartition],
        hashes: Sequence[bytes] | Sequence[Chunk],
        *,
        prefix: bool = False,
        timeout: float | None = None,
        tag: object = None,
        fresh: bool = False,
    ) -> Task:
        """Find the hashes that are in every partition. With `prefix`, stop at the first miss.

        A `Chunk` has one outcome, and is found by its hash, whichever blocks are stored under it.
        An NFS client caches "not found" for up to a minute. `fresh` makes it ask its server again.
        """
        shards = [partitions] if isinstance(partitions, Partition | ChunkPartition) else partitions
        if timeout is None:
            timeout = self.config.lookup_timeout_ms / 1000
        task = self._native.lookup(shards, hashes, prefix, timeout, fresh)
        return self._track(task, None, tag)

    def lookup_prefix(
        self,
        partitions: Partition | ChunkPartition | Sequence[Partition] | Sequence[ChunkPartition],
        hashes: Sequence[bytes],
        *,
        chunk_blocks: int = 1,
        first: int = 0,
        exact: bool = True,
        fresh: bool = False,
        timeout: float | None = None,
        tag: object = None,
    ) -> Task:
        """Find how many leading blocks are in every partition, as whole chunks and then a tail.

        `hashes[i]` is the name that a chunk would have if it ended with the block at position
        `first + i`. The task has an outcome for each block, and its `prefix` is the answer. If it
        is late or cancelled, that is what it had found by then.

        Without `exact`, most chunks are looked for in one partition only, so the answer can reach
        past a missing file: docs/architecture.md says when. `fresh` is as for `lookup`, and
        implies `exact`.
        """
        if chunk_blocks < 1 or first < 0:
            raise ValueError(
                f"expected chunk_blocks of 1 or more and first of 0 or more, "
                f"not {chunk_blocks} and {first}"
            )
        shards = [partitions] if isinstance(partitions, Partition | ChunkPartition) else partitions
        if timeout is None:
            timeout = self.config.lookup_timeout_ms / 1000
        task = self._native.lookup_prefix(
            shards, hashes, chunk_blocks, first, exact, fresh, timeout
        )
        return self._track(task, None, tag)

    def load(
        self,
        partition: Partition | ChunkPartition,
        hashes: Sequence[bytes] | Sequence[Chunk],
        memory: Memory,
        slots: Sequence[int],
        *,
        parts: range | None = None,
        stream: int = 0,
        use: Use | None = None,
        timeout: float | None = None,
        tag: object = None,
    ) -> Task:
        """Verify each block, and copy it to its slot, whole or only its `parts`.

        A `Chunk` may ask for any run of the blocks that are stored under its hash, and is missing
        if some of them are not. A chunk that fails may have written some of its slots.
        """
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
        self._policy_file.start(partition)
        return self._track(task, memory, tag)

    def dump(
        self,
        partition: Partition | ChunkPartition,
        hashes: Sequence[bytes] | Sequence[Chunk],
        memory: Memory,
        slots: Sequence[int],
        *,
        stream: int = 0,
        use: Use | None = None,
        timeout: float | None = None,
        tag: object = None,
        write_through: bool = True,
    ) -> Task:
        """Save the block in each slot. Do not change the slots until `Task.released`.

        A `Chunk` replaces a stored one that has its hash and fewer blocks. Without `write_through`,
        the blocks go only to the memory tier.
        """
        if not (write_through or self.config.has_memory_tier):
            raise ValueError("a dump without write_through needs a pipeline with the Cache stage")
        seconds = self._transfer_timeout(timeout)
        after = memory.device.record_fence(stream)
        task = self._native.dump(
            partition, hashes, memory.native, slots, use or Use.now(), seconds, after, write_through
        )
        self._policy_file.start(partition)
        return self._track(task, memory, tag)

    def touch(
        self,
        partition: Partition | ChunkPartition,
        hashes: Sequence[bytes] | Sequence[Chunk],
        use: Use | None = None,
    ) -> None:
        """Record a use that moved no bytes, such as a hit in the engine's own cache."""
        self._native.touch(partition, hashes, use or Use.now())
        self._policy_file.start(partition)

    def prefetch(
        self,
        partition: Partition | ChunkPartition,
        hashes: Sequence[bytes] | Sequence[Chunk],
        memory: Memory,
        *,
        use: Use | None = None,
        tag: object = None,
    ) -> Task:
        """Read blocks into the memory tier. `memory` only gives their sizes, and is not written."""
        seconds = self._transfer_timeout(None)
        task = self._native.prefetch(partition, hashes, memory.native, use or Use.now(), seconds)
        return self._track(task, memory, tag)

    def cache_changes(self) -> list[tuple[int, bytes, bool]]:
        """The blocks that have entered or left the memory tier since the last call.

        Each item is `(group, hash, has_entered)`. The first call starts the record.
        """
        return self._native.cache_changes()

    def clear_cache(self) -> None:
        """Empty the memory tier. The stages behind it keep their blocks."""
        self._native.clear_cache()

    def finished(self) -> list[Task]:
        """The tasks with a `tag` that are done. Each is returned once."""
        self._log_notices()
        running, finished = [], []
        for task in self._tasks:
            if not task.done():
                running.append(task)
            elif task.tag is not None:
                finished.append(task)
        self._tasks = running
        return finished

    def health(self) -> Health:
        state, detail = self._native.health()
        return Health(State(state), detail)

    def stats(self) -> dict[str, StageStats]:
        """Each stage's counters, by its lower-case name. Any thread may ask, even after `close`."""
        return {stage: StageStats(*counts) for stage, counts in self._native.stats().items()}

    def collector_stats(self) -> CollectorStats:
        """What this process has evicted and expired. Any thread may ask, even after `close`."""
        return CollectorStats(*self._collector.read())

    def close(self, drain: float | None = None) -> None:
        """Let tasks run for `drain` seconds, or to their deadlines if None. Cancel what is left."""
        self._log_notices()
        seconds = math.inf if drain is None else drain
        self._policy_file.close(0)  # The last save then overlaps with the drain.
        self._native.close(seconds)
        self._collector_log.close()
        self._policy_file.close(min(seconds, _LAST_SAVE_S))

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transfer_timeout(self, timeout: float | None) -> float:
        return self.config.timeout_ms / 1000 if timeout is None else timeout

    def _track(self, native: _native.Task, memory: Memory | None, tag: object) -> Task:
        """Keep a reference to the task, and so to its memory, even if the caller drops both."""
        self._log_notices()
        # A caller may never call `finished`. Pruning whenever the list has doubled bounds it, at a
        # constant cost for each task.
        if len(self._tasks) >= self._prune_at:
            self._tasks = [t for t in self._tasks if t.tag is not None or not t.done()]
            self._prune_at = 2 * len(self._tasks) + 16
        self._tasks.append(Task(native, memory, tag))
        return self._tasks[-1]

    def _log_notices(self) -> None:
        """Log the warnings that native threads have queued, since they never call into Python."""
        for notice in self._native.take_notices():
            logger.warning("%s", notice)
