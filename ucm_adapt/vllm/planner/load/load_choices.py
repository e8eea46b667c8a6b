"""Puts each request's hit to the policy in rates/, and keeps the policy's view of the link true."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

from ucm_adapt.log import logger
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.messages import BlockRun, LinkReading, Read
from ucm_adapt.vllm.planner.groups import Group
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.rates.choice import Hit
from ucm_adapt.vllm.planner.rates.link import Link
from ucm_adapt.vllm.planner.rates.policy import LoadPolicy, Offer, PolicyOptions
from ucm_adapt.vllm.planner.rates.prefill_rate import PrefillRate
from ucm_adapt.vllm.planner.rates.rate_report import RateReport
from ucm_adapt.vllm.planner.request_state import RequestState
from ucm_adapt.vllm.planner.search.prefix_lookup import PrefixLookup
from ucm_adapt.vllm.planner.search.tiers import Tiers


class Prefills(Protocol):
    """The engine's prefills. `scheduler/prefills.py` implements this."""

    rate: PrefillRate

    def remaining(self) -> Iterable[range]:
        """For each running request that prefills, the positions that have yet to be computed."""


class LoadChoices:
    """Chooses how much of each hit is loaded. With `load_policy: always`, it only measures."""

    def __init__(
        self,
        tiers: Tiers,
        pool_blocks: int,
        options: PlannerOptions,
        metrics: Metrics,
        prefills: Prefills | None,
    ) -> None:
        self._tiers = tiers
        self._groups = groups = tiers.groups
        self._options = options
        self._metrics = metrics
        self._link = Link(options.ranks)
        rate, remaining = (
            (prefills.rate, prefills.remaining) if prefills else (PrefillRate(), tuple)
        )
        sizes = PolicyOptions(pool_blocks, options.in_flight_tokens(groups), options.may_prefetch)
        self._policy = LoadPolicy(groups, rate, self._link, remaining, sizes)
        self._report = RateReport(groups, rate, self._link, metrics, options.always_loads)
        self._unasked: dict[str, RequestState] = {}  # the requests with no blocks yet, in order
        self._offers: dict[str, Offer] = {}  # by request id, until the request runs

    @property
    def is_link_idle(self) -> bool:
        return self._link.is_idle

    # One request's way.

    def add(self, request: RequestState) -> None:
        self._unasked[request.id] = request

    def choose(self, request: RequestState, tokens: int) -> int | None:
        """How many of the `tokens` that can be loaded to load, or None if the request must wait."""
        self._offers.pop(request.id, None)
        if not tokens or self._options.always_loads:
            return tokens
        if self._policy.is_deferred(request.id):
            return None
        hit = self._hit(request, request.local_hit + tokens)
        if (offer := self._policy.offer(hit, self._next_prompt(request))) is None:
            return None
        self._offers[request.id] = offer
        return offer.end - hit.start

    def allows_layerwise(self, request: RequestState) -> bool:
        offer = self._offers.get(request.id)
        return offer is None or self._policy.allows_layerwise(offer)

    def on_allocated(self, request: RequestState) -> Hit | None:
        """vLLM has taken our offer. Returns the hit, if some of it is declined."""
        self._unasked.pop(request.id, None)
        offer = self._offers.get(request.id)
        if offer is None or offer.end == offer.hit.end:
            return None
        self._offers[request.id] = offer._replace(hit=offer.load)  # vLLM allocates twice for a load
        self._link.remove(request.id)
        self._metrics.add(catalogue.DECLINED_TOKENS, offer.hit.end - offer.end)
        logger.debug(
            "request_id: %s computes its hit from token %d to %d, since that is sooner",
            *(request.id, offer.end, offer.hit.end),
        )
        return offer.hit

    def on_load_started(self, request: RequestState, tokens: int, layerwise: bool) -> None:
        if layerwise:
            return
        load = self._hit(request, request.local_hit + tokens)
        if any(load.blocks.values()):
            self._link.start(request.id, load.first_chunk, load.blocks, is_prefetch=False)
        offer = self._offers.get(request.id)
        if offer is not None:
            self._policy.on_started(load, offer.is_speed_check)

    def on_load_ended(self, request: RequestState) -> None:
        self._policy.on_arrived(request.id)

    def remove(self, request: RequestState) -> None:
        """The request runs or has gone."""
        self._unasked.pop(request.id, None)
        self._offers.pop(request.id, None)
        self._policy.remove(request.id)

    # Prefetches.

    def prefetch_end(self, request: RequestState, end: int, tokens_ahead: Iterable[range]) -> int:
        """How far to prefetch a hit that ends at `end`, while the engine has those to prefill."""
        if self._options.always_loads:
            return end
        return self._policy.prefetch_end(self._hit(request, end), tokens_ahead)

    def speed_check_tokens(self, declined: Hit) -> int:
        """How many tokens of a declined hit to prefetch, to see whether storage has recovered."""
        return self._policy.speed_check_tokens(declined)

    def unread(self, request: RequestState, end: int) -> dict[int, range]:
        """For each group, the blocks of a hit that ends at `end` which only storage has."""
        if (lookup := request.lookup.best) is None:
            return {}
        unread = ((g.index, self._unread(request, lookup, g, end)) for g in self._groups)
        return {group: positions for group, positions in unread if positions}

    def on_prefetch_started(self, name: str, runs: Sequence[BlockRun]) -> None:
        blocks = {run.group: run.blocks for run in runs}
        self._link.start(name, runs[0].hashes[0], blocks, is_prefetch=True)

    # Each step.

    def end_step(self) -> tuple[list[Read], list[str]]:
        """The reads that start in this step, and the requests whose loads have fallen behind."""
        if self._tiers.has_storage:
            self._report.update()
        behind = self._policy.end_step()
        for request_id in behind:
            self._link.remove(request_id)
        return self._link.take(), behind

    def on_reading(self, reading: LinkReading) -> None:
        self._link.add(reading)

    def _hit(self, request: RequestState, end: int) -> Hit:
        unread, lookup, first_chunk = self.unread(request, end), request.lookup.best, b""
        starts = (at.start * self._groups[group].block_tokens for group, at in unread.items())
        for group, positions in itertools.islice(unread.items(), 1):
            assert lookup is not None
            first_chunk = _chunk_name(lookup, group, positions.start)
        awaits_handoff = request.params.last_block is not None and self._options.handoff_timeout > 0
        return Hit(
            request.id,
            request.local_hit,
            min(starts, default=end),
            end,
            len(request.inputs.tokens),
            {group: len(positions) for group, positions in unread.items()},
            first_chunk,
            is_handoff=awaits_handoff or self._options.only_decodes,
        )

    def _unread(self, request: RequestState, lookup: PrefixLookup, group: Group, end: int) -> range:
        needed, index = group.needed_blocks(end), group.index
        in_engine = request.local_hit // group.block_tokens
        rest = range(max(needed.start, in_engine, lookup.blocks_in_memory[index]), needed.stop)
        if not self._tiers.has_storage:
            return rest[:0]

        def is_unread(position: int) -> bool:
            return not self._tiers.memory_index.has(index, _chunk_name(lookup, index, position))

        # Reads that have run since the lookup have filled the memory tier from the front.
        if rest and not is_unread(rest.start):
            return rest[bisect.bisect(rest, False, key=is_unread) :]
        return rest

    def _next_prompt(self, request: RequestState) -> int:
        """The length of the next request in the queue, if it is ready to be admitted."""
        others = (other for other in self._unasked.values() if other is not request)
        following = next(others, None)
        if following is None or following.lookup.current is None or not self._policy.has_rates:
            return 0
        return len(following.inputs.tokens) if following.lookup.current.poll() else 0


def _chunk_name(lookup: PrefixLookup, group: int, position: int) -> bytes:
    return lookup.run(group, range(position, position + 1), [], 0).hashes[0]
