"""A rank's part of each cache group, and the store's calls on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ucm_adapt.store import Memory, Partition, Store, Task
from ucm_adapt.vllm.messages import BlockRun, Hint, Load, LoraKey, Save


@dataclass(frozen=True)
class Share:
    memory: Memory
    layers: tuple[str, ...]  # one for each of the memory's parts
    shard: int
    # Ranks with equal tensors take turns to write them.
    turn: int = 0
    turns: int = 1


class Shares:
    """Work that was planned for other weights than this rank has expires unstarted."""

    def __init__(self, store: Store, shares: Mapping[int, Share], rank: int) -> None:
        self.store = store
        self.by_group = shares
        self.rank = rank
        self.adapters: dict[int, bytes] = {}  # the digest of each, as it was last read
        self.namespace = b""
        self.outdated: bytes | None = None  # a namespace
        self.stream = 0  # has the engine's compute, which may still be writing to blocks

    def own(self, load: Load) -> list[BlockRun]:
        return [run for run in load.runs if run.group in self.by_group]

    def load(
        self, load: Load, run: BlockRun, parts: range | None = None, tag: object = None
    ) -> Task:
        return self.store.load(
            self._partition(run),
            run.hashes,
            self.by_group[run.group].memory,
            run.block_ids,
            parts=parts,
            stream=self.stream,
            timeout=self._timeout(load.adapter),
            use=run.use,
            tag=tag,
        )

    def dump(self, save: Save) -> Task | None:
        """None if it is other ranks' work."""
        run, share = save.run, self.by_group.get(save.run.group)
        if share is None or save.id % share.turns != share.turn:
            return None
        return self.store.dump(
            self._partition(run),
            run.hashes,
            share.memory,
            run.block_ids,
            stream=self.stream,
            timeout=self._timeout(save.adapter),
            use=run.use,
            tag=save,
        )

    def touch(self, run: BlockRun) -> None:
        if run.group in self.by_group:
            self.store.touch(self._partition(run), run.hashes, run.use)

    def prefetch(self, hint: Hint) -> Task | None:
        run, share = hint.run, self.by_group.get(hint.run.group)
        if share is None:
            return None
        partition = self._partition(run)
        return self.store.prefetch(partition, run.hashes, share.memory, use=run.use, tag=hint)

    def block_bytes(self, run: BlockRun) -> int:
        return sum(self.by_group[run.group].memory.part_sizes)

    def _partition(self, run: BlockRun) -> Partition:
        return Partition(self.namespace, run.group, self.by_group[run.group].shard)

    def _timeout(self, adapter: LoraKey | None) -> float | None:
        replaced = adapter and self.adapters.get(adapter.id) != adapter.digests[self.rank]
        return 0 if replaced or self.namespace == self.outdated else None
