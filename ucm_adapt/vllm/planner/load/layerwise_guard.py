"""Keeps the blocks of a layerwise load from other requests until the load is known to be good.

A layerwise load runs inside the request's first forward pass. vLLM puts the request's blocks in
its prefix cache as soon as it schedules that pass, before anything is loaded. Other requests are
kept off those blocks until the pass ends, so a failed load spoils one request and no other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ucm_adapt.vllm.messages import Load
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.pool import NULL_BLOCK, BlockPool


@dataclass
class _GuardedLoad:
    """A layerwise load whose pass has not ended, or has failed and is still being cleaned up."""

    load: Load
    start: int  # the position of the first token that it loads
    first_tokens: list[int]  # from `start` to the next boundary, to recognise the same prefix by
    steps_in_flight: int = 0
    block_ids: set[int] = field(default_factory=set)  # all that the request has had after `start`
    has_failed: bool = False


class LayerwiseGuard:
    """Follows each layerwise load from its plan to the output of its pass."""

    def __init__(self, pool: BlockPool, groups: Groups) -> None:
        self._pool = pool
        self._groups = groups
        self._loads: dict[str, _GuardedLoad] = {}  # by request id

    def __bool__(self) -> bool:
        """Whether any load is guarded. If none is, the other methods have nothing to do."""
        return bool(self._loads)

    def add(self, load: Load, tokens: Sequence[int], start: int) -> None:
        self._loads[load.request_id] = _GuardedLoad(load, start, self._tokens_at(tokens, start))

    def add_blocks(self, request_id: str, block_ids: Iterable[int]) -> None:
        """Guards blocks outside the request's table, which vLLM puts in its prefix cache too."""
        if (guarded := self._loads.get(request_id)) is not None:
            guarded.block_ids.update(block_ids)

    def must_wait(self, request_id: str, tokens: Sequence[int], local_hit: int) -> bool:
        """Whether a waiting request is guarded itself, or its local hit may have guarded blocks."""
        return request_id in self._loads or any(
            local_hit > guarded.start
            and self._tokens_at(tokens, guarded.start) == guarded.first_tokens
            for guarded in self._loads.values()
            if not guarded.has_failed
        )

    def begin_step(self, scheduled: Mapping[str, int]) -> None:
        for request_id, guarded in list(self._loads.items()):
            if request_id in scheduled:
                guarded.steps_in_flight += 1
                for group in self._groups:
                    first = guarded.start // group.block_tokens
                    guarded.block_ids.update(self._pool.table(request_id, group.index, first))
            elif guarded.has_failed and not guarded.steps_in_flight:
                # The request may be scheduled again only after a step without it, since vLLM's
                # model runner has to see a request gone before it can take it back.
                del self._loads[request_id]

    def end_step(self, scheduled: Mapping[str, int], invalid_blocks: set[int]) -> list[str]:
        """Returns the step's requests whose output is wrong, because their load has failed.

        The blocks of guarded loads are taken out of `invalid_blocks`.
        """
        failed = []
        for request_id in self._loads.keys() & scheduled.keys():
            guarded = self._loads[request_id]
            guarded.steps_in_flight -= 1
            if not guarded.has_failed:
                loaded = {block_id for run in guarded.load.runs for block_id in run.block_ids}
                guarded.has_failed = not invalid_blocks.isdisjoint(loaded)
                invalid_blocks -= loaded
            if guarded.has_failed:
                failed.append(request_id)
            else:
                del self._loads[request_id]
        return failed

    def evict_blocks(self, request_id: str) -> None:
        """Takes a failed request's blocks out of vLLM's prefix cache.

        Call this after the request has been preempted, since freeing blocks can cache more of them.
        """
        guarded = self._loads[request_id]
        self._pool.forget(guarded.block_ids - {NULL_BLOCK})
        guarded.block_ids.clear()

    def _tokens_at(self, tokens: Sequence[int], start: int) -> list[int]:
        return list(tokens[start : start + self._groups.alignment])
