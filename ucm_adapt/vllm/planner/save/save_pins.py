"""Pins the blocks of each chunk that is to be saved, within a budget.

A pin is a reference in vLLM's pool, which makes a block outlive a preemption or its request's end.
Full attention's blocks stay in the request's table, so they are pinned when their chunk is
complete. vLLM frees a windowed group's blocks while the request runs, so those that may be gone by
then are *pinned ahead*, even before they are computed, until no chunk can need them.
"""

from __future__ import annotations

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.pool import NULL_BLOCK, BlockPool
from ucm_adapt.vllm.planner.request_state import PinnedBlocks, RequestState


class SavePins:
    """The owner of every pin that is taken for a save. They hold at most half of the pool."""

    def __init__(self, pool: BlockPool, speculates: bool, metrics: Metrics) -> None:
        self.dropped_blocks = 0
        self._pool = pool
        self._speculates = speculates
        self._metrics = metrics
        self._pins_left = pool.size() // 2
        self._warn = ThrottledWarning()

    def pin_ahead(
        self, request: RequestState, group: Group, tokens: int, last_chance: bool
    ) -> None:
        """Pins a windowed group's blocks up to `tokens`, if a chunk may yet need them.

        Blocks for which no pin is left wait for a later call, or at `last_chance` are dropped.
        """
        ahead = request.save.pinned[group]
        next_chunk = group.chunk_ending_at(request.save.next_block[group.index] + 1)
        first = max(ahead.next_position, next_chunk.start, _first_held(request, group))
        end = tokens // group.block_tokens
        if first >= end:
            return
        table = enumerate(self._pool.table(request.id, group.index, first, end), first)
        wanted = [
            (position, block_id)
            for position, block_id in table
            if position not in ahead.block_ids
            and request.save.ends.may_need(group, position)
            and self._is_valid(request, group, position, block_id)
        ]
        # vLLM would have freed these blocks, so our pins can be the reason why the request is
        # preempted. After the second time, it takes no such pins until its end.
        allowed = 0 if request.preemptions > 1 and not last_chance else max(self._pins_left, 0)
        self._keep(request, group, dict(wanted[:allowed]))
        left_out = wanted[allowed:]
        ahead.next_position = left_out[0][0] if left_out else end
        ahead.has_lacked_pins |= bool(left_out)
        if last_chance and left_out and group.kind is GroupKind.RECURRENT:
            self._drop(request, group, len(left_out))

    def pin_checkpoint(
        self, request: RequestState, group: Group, position: int, block_id: int
    ) -> None:
        """Pins a state that is outside the block table, or drops it: vLLM frees it in this step."""
        if self._pins_left <= 0:
            self._drop(request, group, 1)
        elif position not in request.save.pinned[group].block_ids:
            self._keep(request, group, {position: block_id})

    def take_chunks(
        self, request: RequestState, group: Group, tokens: int, last_chance: bool
    ) -> list[PinnedBlocks]:
        """Pins the group's unsaved chunks that end within `tokens`, which are computed for certain.

        The caller has to `unpin` each chunk's blocks. Chunks for which too few pins are left wait
        for a later call, or at `last_chance` are dropped.
        """
        if group.kind is GroupKind.FULL_ATTENTION:
            return self._take_attention_chunks(request, group, tokens, last_chance)
        return self._take_windowed_chunks(request, group, tokens, last_chance)

    def unpin_ahead(self, request: RequestState) -> None:
        """The request has stopped, so it completes no more chunks."""
        for ahead in request.save.pinned.values():
            self.unpin(list(ahead.block_ids.values()))
        request.save.pinned.clear()

    def unpin(self, block_ids: list[int]) -> None:
        if block_ids:
            self._pool.unpin(block_ids)
            self._pins_left += len(block_ids)

    def _take_attention_chunks(
        self, request: RequestState, group: Group, tokens: int, last_chance: bool
    ) -> list[PinnedBlocks]:
        state = request.save
        chunks: list[PinnedBlocks] = []
        ends = state.ends.between(group, state.next_block[group.index], tokens)
        for end in ends:
            first = group.chunk_start(end - 1)
            fits = end - first <= self._pins_left
            if not fits and last_chance:  # a shorter tail still gives a hit
                affordable = (first + self._pins_left) * group.block_tokens
                end = state.ends.last_possible(group, affordable)
            if (fits or last_chance) and end > max(first, state.next_block[group.index]):
                block_ids = self._pool.table(request.id, group.index, first, end)
                self._pin(block_ids)
                chunks.append(PinnedBlocks(group, range(first, end), block_ids))
                state.next_block[group.index] = end
            if not fits:
                if last_chance:
                    self._drop(request, group, ends[-1] - state.next_block[group.index])
                break
        return chunks

    def _take_windowed_chunks(
        self, request: RequestState, group: Group, tokens: int, last_chance: bool
    ) -> list[PinnedBlocks]:
        state, ahead = request.save, request.save.pinned[group]
        chunks: list[PinnedBlocks] = []
        if group.kind is GroupKind.RECURRENT and not last_chance:  # states may wait for a pin
            tokens = min(tokens, ahead.next_position * group.block_tokens)
        for end in state.ends.between(group, state.next_block[group.index], tokens):
            blocks = self._blocks_of_chunk(request, group, end)
            if len(blocks.keys() - ahead.block_ids.keys()) > max(self._pins_left, 0):
                if not last_chance:
                    self._unpin_before(request, group, group.chunk_ending_at(end).start)
                    return chunks
                self._drop(request, group, len(blocks))
            elif blocks:
                chunks.append(self._take(request, group, blocks))
            state.next_block[group.index] = end
        self._unpin_before(request, group, _first_still_needed(request, group, tokens))
        return chunks

    def _blocks_of_chunk(self, request: RequestState, group: Group, end: int) -> dict[int, int]:
        """The ids of a windowed chunk's blocks by position, or nothing if any is lacking.

        A request that resumed from a hit never had the blocks before that hit's window. Its chunk
        goes without them, and still serves the hits that end later.
        """
        ahead = request.save.pinned[group]
        first = max(group.chunk_ending_at(end).start, _first_held(request, group))
        blocks = dict.fromkeys(range(first, end), NULL_BLOCK)
        if blocks and group.kind is GroupKind.SLIDING_WINDOW:
            blocks.update(enumerate(self._pool.table(request.id, group.index, first, end), first))
        blocks = {at: ahead.block_ids.get(at, block_id) for at, block_id in blocks.items()}
        if NULL_BLOCK not in blocks.values():
            return blocks
        if ahead.has_lacked_pins and group.kind is GroupKind.SLIDING_WINDOW:
            self._drop(request, group, len(blocks))
        return {}

    def _take(self, request: RequestState, group: Group, blocks: dict[int, int]) -> PinnedBlocks:
        """Gives a chunk its pins. It takes over those that the next chunk cannot need."""
        ahead, positions = request.save.pinned[group].block_ids, range(min(blocks), max(blocks) + 1)
        next_chunk = group.chunk_ending_at(positions.stop + 1)
        taken_over = {at for at in positions if at < next_chunk.start and at in ahead}
        self._pin([block_id for at, block_id in blocks.items() if at not in taken_over])
        for position in taken_over:
            del ahead[position]
        return PinnedBlocks(group, positions, list(blocks.values()))

    def _keep(self, request: RequestState, group: Group, blocks: dict[int, int]) -> None:
        """Pins blocks ahead. A state in the prompt is there for a hit, so it gets tails."""
        self._pin(list(blocks.values()))
        request.save.pinned[group].block_ids.update(blocks)
        if group.kind is GroupKind.RECURRENT:
            for position in blocks:
                if (tokens := (position + 1) * group.block_tokens) <= request.prefill_tokens:
                    request.save.ends.add_tail(tokens)

    def _unpin_before(self, request: RequestState, group: Group, position: int) -> None:
        block_ids = request.save.pinned[group].block_ids
        self.unpin([block_ids.pop(at) for at in sorted(block_ids) if at < position])

    def _is_valid(self, request: RequestState, group: Group, position: int, block_id: int) -> bool:
        """Whether a windowed group's block has, or is about to have, the data of its position."""
        if block_id == NULL_BLOCK:
            return False
        if group.kind is GroupKind.SLIDING_WINDOW:
            return True
        # A state block gets the state at which a step ends, which need not be the block's end. A
        # step ends at every token only in decoding without speculation. For any other block, we
        # go by whether vLLM itself has cached it as the state at that end.
        end = (position + 1) * group.block_tokens
        is_decoded = end >= request.prefill_tokens and not self._speculates
        return is_decoded or self._pool.is_cached(block_id, end)

    def _pin(self, block_ids: list[int]) -> None:
        if block_ids:
            self._pool.pin(block_ids)
            self._pins_left -= len(block_ids)

    def _drop(self, request: RequestState, group: Group, blocks: int) -> None:
        request.save.has_dropped_blocks = True
        self.dropped_blocks += blocks
        self._metrics.add(catalogue.DROPPED_BLOCKS, blocks * len(group.shards))
        self._warn(
            f"dropped {blocks} blocks ({self.dropped_blocks} so far), "
            "since saves already hold half of the KV cache"
        )


def latest_state(request: RequestState, group: Group, tokens: int) -> int:
    """Where a recurrent group's last pinned state within `tokens` ends, in blocks, or else 0."""
    last = request.save.ends.last_possible(group, tokens)
    return max((at + 1 for at in request.save.pinned[group].block_ids if at < last), default=0)


def _first_held(request: RequestState, group: Group) -> int:
    """A request has no blocks from before the window, or the state, that it resumed with."""
    return group.needed_blocks(request.cached_tokens).start


def _first_still_needed(request: RequestState, group: Group, tokens: int) -> int:
    """The first block of the tail that the request would save if it ended at `tokens`."""
    if group.kind is GroupKind.RECURRENT:
        end = latest_state(request, group, tokens)
    else:
        end = request.save.ends.last_possible(group, tokens)
    return group.chunk_ending_at(max(end, request.save.next_block[group.index] + 1)).start
