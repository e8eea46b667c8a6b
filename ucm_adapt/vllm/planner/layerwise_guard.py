"""Requests that compute on top of a layerwise load before we know that it was sound.

The engine puts their blocks in its prefix cache as soon as it schedules them. Nobody is let at
those blocks until the load has ended, so a failure spoils one request and no other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ucm_adapt.vllm.messages import Load
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.pool import NO_BLOCK, Pool


@dataclass
class _Suspect:
    load: Load
    start: int  # the tokens before the load
    first_span: list[int]
    steps: int = 0  # that were scheduled, and have not ended
    block_ids: set[int] = field(default_factory=set)  # all that it has had after `start`
    failed: bool = False


class Unverified:
    def __init__(self, pool: Pool, groups: Groups) -> None:
        self._pool = pool
        self._groups = groups
        self._suspects: dict[str, _Suspect] = {}

    def __bool__(self) -> bool:
        return bool(self._suspects)

    def add(self, load: Load, tokens: Sequence[int], start: int) -> None:
        first_span = list(tokens[start : start + self._groups.span])
        self._suspects[load.request_id] = _Suspect(load, start, first_span)

    def add_blocks(self, request_id: str, block_ids: Iterable[int]) -> None:
        """Blocks outside the request's table, which the engine caches all the same."""
        if (suspect := self._suspects.get(request_id)) is not None:
            suspect.block_ids.update(block_ids)

    def hold_up(self, request_id: str, tokens: Sequence[int], local_tokens: int) -> bool:
        """Whether a waiting request is a suspect, or its local hit may have a suspect's blocks."""
        return request_id in self._suspects or any(
            local_tokens > suspect.start
            and list(tokens[suspect.start : suspect.start + self._groups.span])
            == suspect.first_span
            for suspect in self._suspects.values()
            if not suspect.failed
        )

    def begin_step(self, scheduled: Mapping[str, int]) -> None:
        for request_id, suspect in list(self._suspects.items()):
            if request_id in scheduled:
                suspect.steps += 1
                for group in self._groups:
                    first = suspect.start // group.block_tokens
                    suspect.block_ids.update(self._pool.table(request_id, group.index, first))
            # Only now, since a model runner has to see a request gone before it sees it again.
            elif suspect.failed and not suspect.steps:
                del self._suspects[request_id]

    def end_step(self, scheduled: Mapping[str, int], bad_blocks: set[int]) -> list[str]:
        """The step's requests whose results are wrong. Takes their blocks out of `bad_blocks`."""
        spoiled = []
        for request_id in self._suspects.keys() & scheduled.keys():
            suspect = self._suspects[request_id]
            suspect.steps -= 1
            if not suspect.failed:
                loaded = {block_id for run in suspect.load.runs for block_id in run.block_ids}
                suspect.failed = not bad_blocks.isdisjoint(loaded)
                bad_blocks -= loaded
            if suspect.failed:
                spoiled.append(request_id)
            else:
                del self._suspects[request_id]
        return spoiled

    def disown(self, request_id: str) -> None:
        """Call this once a spoiled request has lost its blocks, which can cache more of them."""
        suspect = self._suspects[request_id]
        self._pool.forget(suspect.block_ids - {NO_BLOCK})
        suspect.block_ids.clear()
