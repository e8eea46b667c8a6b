"""A rank's shard of each cache group, and the store's calls on those shards."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ucm_adapt.store import Chunk, ChunkPartition, Memory, Partition, Store, Task
from ucm_adapt.vllm.messages import BlockRun, Hint, Load, LoraKey, Save


@dataclass(frozen=True)
class Shard:
    """The portion of one cache group's blocks that this rank holds.

    Ranks with equal KV, as under MLA or with more ranks than KV heads, have the same `index`, and
    divide its saves among them. With 4 such ranks, the one whose `writer_index` is 1 writes the
    saves with ids 1, 5, 9 and so on.
    """

    memory: Memory
    layers: tuple[str, ...]  # The name of the layer for each of the memory's parts.
    index: int  # The shard's number in the store.
    writer_index: int = 0
    writers: int = 1
    format_1_index: int = 0  # Its number in format 1, which stored a KV head for each of its ranks.


class ShardedStore:
    """The store as one rank uses it: it turns a plan's block runs into calls on the rank's shards.

    A load or a save that was planned for other weights than the rank now has is given a timeout of
    0. It then expires without copying anything, and is reported like any other failure.
    """

    def __init__(self, store: Store, shards: Mapping[int, Shard], rank: int) -> None:
        self.store = store
        # With pipeline parallelism, a rank can have no layer of a group, and so no shard of it.
        self.by_group = shards
        self.rank = rank
        self.lora_digests: dict[int, bytes] = {}  # Of each LoRA adapter as last read, by its id.
        self.namespace = b""  # That of the current plan.
        self.format_1_namespace = b""  # The same, for the runs in format 1.
        self.outdated_namespace: bytes | None = None  # It stands for weights that were replaced.
        # The engine's compute stream. A copy waits for its kernels, which may still use the blocks.
        self.stream = 0

    def local_runs(self, load: Load) -> list[BlockRun]:
        """Returns the load's runs in the groups of which this rank has a shard."""
        return [run for run in load.runs if run.group in self.by_group]

    def load(
        self, load: Load, run: BlockRun, parts: range | None = None, tag: object = None
    ) -> Task:
        """Starts to load one of the local runs. `parts` chooses layers, and None means all."""
        return self.store.load(
            self._partition(run),
            _names(run),
            self.by_group[run.group].memory,
            run.block_ids,
            parts=parts,
            stream=self.stream,
            timeout=self._timeout(load.adapter),
            use=run.use,
            tag=tag,
        )

    def writes(self, save: Save) -> bool:
        """Whether this rank is the one to put its shard of the save in storage."""
        shard = self.by_group.get(save.run.group)
        is_its_turn = shard is not None and save.id % shard.writers == shard.writer_index
        return is_its_turn and not save.is_for_memory

    def save(self, save: Save) -> Task | None:
        """Starts a save, or returns None if this rank has no part in it.

        A hit in memory needs every rank, so one that leaves the write to another still fills its
        own memory tier.
        """
        run, shard = save.run, self.by_group.get(save.run.group)
        if shard is None or not (self.writes(save) or self.store.config.has_memory_tier):
            return None
        return self.store.dump(
            self._partition(run),
            _names(run),
            shard.memory,
            run.block_ids,
            stream=self.stream,
            timeout=self._timeout(save.adapter),
            use=run.use,
            tag=save,
            write_through=self.writes(save),
        )

    def touch(self, run: BlockRun) -> None:
        """Marks the run's blocks as recently used, so that they are evicted later."""
        if run.group in self.by_group:
            self.store.touch(self._partition(run), _names(run), run.use)

    def prefetch(self, hint: Hint) -> Task | None:
        """Starts a prefetch, or returns None if this rank has no shard of the group."""
        run, shard = hint.run, self.by_group.get(hint.run.group)
        if shard is None:
            return None
        partition = self._partition(run)
        return self.store.prefetch(partition, _names(run), shard.memory, use=run.use, tag=hint)

    def block_bytes(self, run: BlockRun) -> int:
        """The size of this rank's shard of one block in the run's group."""
        return sum(self.by_group[run.group].memory.part_sizes)

    def _partition(self, run: BlockRun) -> Partition | ChunkPartition:
        shard = self.by_group[run.group]
        if run.owner is None:
            return Partition(self.format_1_namespace, run.group, shard.format_1_index)
        return ChunkPartition(self.namespace, run.group, shard.index, run.owner)

    def _timeout(self, lora: LoraKey | None) -> float | None:
        """Returns 0 if the work was planned for other weights, or None for the store's default."""
        if lora is not None and not self.lora_digests.get(lora.id, b"").startswith(
            lora.digests[self.rank]
        ):
            return 0
        return 0 if self.namespace == self.outdated_namespace else None


def _names(run: BlockRun) -> list[bytes] | list[Chunk]:
    return run.hashes if run.owner is None else run.chunks
