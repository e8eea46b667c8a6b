"""Keeps whole prefixes when storage cannot take every save.

A hit needs every block of full attention before it. So once slow storage has lost one of those, its
request has a *gap*, and nothing more of that request is written. Nor is anything of a request that
left the same chunk to it. Errors make no gap: they pass, and the lost chunk is saved again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.messages import Save
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.rates.write_backlog import WriteBacklog
from ucm_adapt.vllm.planner.request_state import RequestState


@dataclass
class _Write:
    """A save that storage has yet to finish, and that has not been given up."""

    save: Save
    is_needed_later: bool  # whether every later hit needs its blocks
    requests: list[RequestState] = field(default_factory=list)  # its own, and those that rely on it

    @property
    def is_for_handoff(self) -> bool:
        return any(request.save.producer is not None for request in self.requests)


class SavePrefixes:
    """Decides which saves are written. One that a decode server waits for always is."""

    def __init__(
        self, backlog: WriteBacklog, cancel: Callable[[int], None], metrics: Metrics
    ) -> None:
        """`cancel` is called with the id of each save that is given up."""
        self._backlog = backlog
        self._cancel = cancel
        self._metrics = metrics
        self._writes: dict[int, _Write] = {}  # by save id, in order
        self._warn = ThrottledWarning()

    @property
    def is_behind(self) -> bool:
        return self._backlog.is_behind

    def admits(self, request: RequestState, group: Group, blocks: int) -> bool:
        """Whether to write so many more blocks of the request."""
        if request.save.producer is not None:
            return True
        # A window or a state is small, and the attention blocks before it are useless without it.
        is_small = group.kind is not GroupKind.FULL_ATTENTION
        return not request.save.has_gap and (is_small or self._backlog.has_room(blocks))

    def add(self, request: RequestState, group: Group, save: Save) -> None:
        self._writes[save.id] = _Write(save, group.kind is GroupKind.FULL_ATTENTION, [request])
        self._backlog.add(save.id, save.run.blocks)

    def leave_out(self, request: RequestState, group: Group, first: int, blocks: int) -> None:
        """Storage is not given so many of the request's blocks, from position `first` on."""
        if group.kind is GroupKind.FULL_ATTENTION:
            _note_gap(request, group.index, first)
        self._metrics.add(catalogue.DROPPED_BLOCKS, blocks * len(group.shards))
        self._warn_of_backlog()

    def rely_on(self, request: RequestState, save_id: int) -> bool:
        """Leaves some of the request's chunks to another's save, if that is to be written."""
        if (write := self._writes.get(save_id)) is None:
            return False
        if request not in write.requests:
            write.requests.append(request)
        return True

    def on_ended(self, save: Save, stored_blocks: int) -> None:
        if stored_blocks < save.run.blocks and self._backlog.has_expired(save.id):
            self._lose(save.id)
        self._writes.pop(save.id, None)
        self._backlog.remove(save.id, stored_blocks)

    def give_up(self, save_id: int) -> None:
        """Cancels a save, and the later ones that would be useless without it."""
        self._cancel(save_id)
        self._lose(save_id)

    def trim(self) -> None:
        """Gives up the saves that storage would not get to in time. Call this in every step."""
        for save_id in self._backlog.excess():
            if save_id in self._writes and not self._writes[save_id].is_for_handoff:
                self.give_up(save_id)
                self._warn_of_backlog()

    def _lose(self, save_id: int) -> None:
        if (lost := self._writes.pop(save_id, None)) is None:
            return
        self._backlog.remove(save_id)
        broken = self._break_chains(lost)
        for later_id, write in list(self._writes.items()) if broken else ():
            if later_id > save_id and write.requests[0] in broken and not write.is_for_handoff:
                del self._writes[later_id]
                self._backlog.remove(later_id)
                self._cancel(later_id)
                broken |= self._break_chains(write)

    def _break_chains(self, lost: _Write) -> set[RequestState]:
        if not lost.is_needed_later:
            return set()
        for request in lost.requests:
            _note_gap(request, lost.save.run.group, lost.save.run.use.depth)
        return set(lost.requests)

    def _warn_of_backlog(self) -> None:
        self._warn(
            "blocks were not saved: storage writes more slowly than the engine prefills, so it "
            "gets only the start of some prompts"
        )


def _note_gap(request: RequestState, group: int, position: int) -> None:
    state = request.save
    state.has_gap = state.has_dropped_blocks = True
    state.first_lost_block[group] = min(state.first_lost_block.get(group, position), position)
