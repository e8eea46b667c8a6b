"""Decides what to look up and load."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.messages import Hint, Load, Shortfall
from ucm_adapt.vllm.planner.handoff import Wait
from ucm_adapt.vllm.planner.lookup import Search, Shelves
from ucm_adapt.vllm.planner.pool import Pool
from ucm_adapt.vllm.planner.request_state import Tracked

# A local disk answers well within this, which spares a miss a whole engine step.
QUICK_LOOKUP_S = 0.001


class Loads:
    def __init__(
        self,
        shelves: Shelves,
        pool: Pool,
        engine_shares_blocks: bool,
        saved_lately: Callable[[int, bytes], bool],
        tally: Metrics | None = None,
    ) -> None:
        self._tally = Metrics() if tally is None else tally
        self._shelves = shelves
        self._groups = shelves.groups
        self._pool = pool
        self._engine_shares_blocks = engine_shares_blocks
        self._saved_lately = saved_lately
        self._lookups_are_quick = True
        self._loaders: dict[bytes, Tracked] = {}  # by the hash of each span on its way
        self._led: dict[Tracked, list[bytes]] = {}
        self._planned: list[Load] = []
        self._warn = ThrottledWarning()
        self._warn_of_handoff = ThrottledWarning()

    def expect(self, request: Tracked, last_block: bytes, timeout: float) -> None:
        """Have the request wait until it hits as far as a block that another server has named."""
        chain, tokens = request.chain, request.inputs.tokens
        chain.extend(tokens, len(tokens) // chain.unit)
        if last_block in chain.hashes:
            request.wait = Wait((chain.hashes.index(last_block) + 1) * chain.unit, timeout)
        else:
            advice = "compare the namespaces, unless it is one of a list of prompts"
            self._miss_handoff(request, f"its prompt has no such block here: {advice}")

    def look_up(self, request: Tracked, known: Sequence[int] = ()) -> None:
        if request.may_load and not request.load_failed:
            tokens = request.inputs.tokens
            request.chain.extend(tokens, len(tokens) // self._groups.unit)
            request.search = Search(
                self._shelves,
                request.chain,
                len(tokens),
                fresh=request.wait is not None,
                shared_only=request.promise is not None,
                known=known,
            )
            request.searching = True

    def offer(self, request: Tracked, local_tokens: int) -> int | None:
        """How many tokens we can load after the engine's own hit, or None to be asked again."""
        request.local_tokens = local_tokens
        if request.search is None or request.load_failed:
            return 0
        if not self._answered(request, request.search):
            return None
        while self._has_grown(request, request.search):
            self.look_up(request)
            if not self._answered(request, request.search):
                return None
        if request.wait is not None and self._waits_on(request, request.wait, request.search):
            return None
        # The engine needs a token to sample from, so even a whole hit leaves it the last one.
        end = min(self._allowed_hit(request, request.search), len(request.inputs.tokens) - 1)
        # An engine's hit that ends inside a block shares that block, so we cannot write to it.
        if end <= local_tokens or local_tokens % self._groups.span:
            return 0
        return None if self._follows(request) else end - local_tokens

    def start(self, request: Tracked, tokens: int, layerwise: bool) -> Load:
        """Plan the load of `tokens` into the blocks that the engine has found for them."""
        start, end = request.local_tokens, request.local_tokens + tokens
        request.used_at_ns = time.time_ns()
        request.load = Load(request.id, [], request.adapter, layerwise, not self._groups.is_plain)
        for group in self._groups:
            needed = group.needed(end)
            if blocks := range(max(needed.start, start // group.block_tokens), needed.stop):
                block_ids = self._pool.table(request.id, group.index, blocks.start, blocks.stop)
                request.load.runs.append(request.run(group, blocks, block_ids, request.used_at_ns))
        self._planned.append(request.load)
        request.last_load = request.load
        if self._engine_shares_blocks:
            span = self._groups.span
            self._led[request] = request.chain.of(span, start // span, end // span)
            self._loaders.update(dict.fromkeys(self._led[request], request))
        return request.load

    def fill_running_states(self, request: Tracked, load: Load, step_end: int) -> None:
        """Have a layerwise load put each state in the block that the step works in, as well.

        The engine copies the state there before it lets us start, so its copy is of nothing.
        """
        states = {group.index: group for group in self._groups.states}
        for run in load.runs:
            if group := states.get(run.group):
                running = (step_end - 1) // group.block_tokens
                run.block_ids.extend(self._pool.table(request.id, run.group, running, running + 1))
                run.hashes.append(run.hashes[-1])

    def prefetch(self, request: Tracked) -> list[Hint] | None:
        """What a request that is still queued will need from storage, once that is known."""
        if (search := request.search) is None:
            return []
        if not (search.finish() and self._answered(request, search)):
            return None
        hints, now = [], time.time_ns()
        for group in self._groups:
            needed = group.needed(self._allowed_hit(request, search))
            had = max(request.local_tokens // group.block_tokens, search.in_memory[group.index])
            if blocks := range(max(needed.start, had), needed.stop):
                hints.append(Hint(request.id, request.run(group, blocks, [], now)))
        return hints

    def report(self, request: Tracked, shortfall: Shortfall) -> None:
        """One rank's result. After a failure the request computes, and saves, the rest."""
        if shortfall and not request.load_failed and (load := request.last_load) is not None:
            whole = load.all_or_nothing or load.layerwise
            kept = 0 if whole else min(shortfall.values()) - load.runs[0].use.depth
            self._tally.count_recompute(sum(len(run.hashes) for run in load.runs) - kept)
        for group, block in shortfall.items():
            request.load_failed = True
            request.save_again(group, block)

    def stop(self, request: Tracked) -> None:
        """The request runs or is gone, so its blocks are in the engine's cache or never will be."""
        if request.search is not None:
            request.search.cancel()
        for span in self._led.pop(request, ()):
            if self._loaders.get(span) is request:
                del self._loaders[span]
        request.search = request.load = request.leader = None

    def take(self) -> list[Load]:
        planned, self._planned = self._planned, []
        return planned

    def _allowed_hit(self, request: Tracked, search: Search) -> int:
        """As much of the hit as the request's own limit lets us load."""
        limit = request.local_tokens + request.params.max_loaded_tokens
        if search.hit <= limit:
            return search.hit
        # We know of a window or a state only at the end of the whole hit.
        return 0 if self._groups.fleeting else limit // self._groups.span * self._groups.span

    def _answered(self, request: Tracked, search: Search) -> bool:
        if not request.searching:
            return True
        # The wait is counted from the search's start, so it cannot add up over requests or steps.
        if not search.finish(QUICK_LOOKUP_S * self._lookups_are_quick):
            return False
        if search.slowest:
            self._lookups_are_quick = search.slowest <= QUICK_LOOKUP_S
        request.searching, request.saved = False, list(search.stored)
        for group in self._groups.fleeting:
            request.note_stored(group, group.needed(search.hit))
        self._count(search)
        if search.problem:
            beyond = f" beyond {search.hit} tokens" if search.hit else ""
            self._warn(f"a lookup counts as a miss{beyond}: {search.problem}")
        return True

    def _count(self, search: Search) -> None:
        tier, tally = catalogue.TIERS["cache"], self._tally
        if search.tries_memory:
            tally.add(tier.lookup_blocks, search.asked_of_memory)
            tally.add(tier.lookup_hits, search.found_in_memory)
            tally.add(catalogue.CACHE_MISSES, search.asked_of_memory - search.found_in_memory)
        if search.slowest or search.problem:
            tally.count_lookup(search.slowest, bool(search.problem))

    def _waits_on(self, request: Tracked, wait: Wait, search: Search) -> bool:
        """The last look begins after the deadline, however long the request has been queued."""
        has_come = max(search.hit, request.local_tokens) >= wait.tokens
        if not (has_come or search.problem or search.started >= wait.deadline):
            if wait.is_due(search.started):
                self.look_up(request, search.stored)
            return True
        request.wait = None
        self._tally.observe(catalogue.HANDOFF_MS, (time.monotonic() - wait.started) * 1e3)
        if not has_come:
            late = f"{search.hit} of {wait.tokens} tokens came within handoff_timeout_ms"
            self._miss_handoff(request, search.problem or late)
        return False

    def _miss_handoff(self, request: Tracked, why: str) -> None:
        self._tally.add(catalogue.MISSED_HANDOFFS)
        self._warn_of_handoff(f"request_id: {request.id} goes on without its last block: {why}")

    def _has_grown(self, request: Tracked, search: Search) -> bool:
        """Whether a block at which its search ended is in memory, or has been saved since."""
        if search.missed == request.rechecked:
            return False
        has = self._shelves.residents.has
        if not any(self._saved_lately(*block) or has(*block) for block in search.missed):
            return False
        request.rechecked = search.missed
        return True

    def _follows(self, request: Tracked) -> bool:
        """Wait for a request that is loading our next block: the engine will share it with us.

        Not after such a load has failed, or the followers would fail one after another.
        """
        if request.leader is not None and request.leader.load_failed:
            return False
        span = self._groups.span
        first = request.local_tokens // span
        request.leader = self._loaders.get(request.chain.of(span, first, first + 1)[0])
        return request.leader is not None and not request.leader.load_failed
