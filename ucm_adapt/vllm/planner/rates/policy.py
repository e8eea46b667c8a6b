"""Decides how much of each hit to load, and ends the loads that have fallen behind."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.rates.choice import MARGIN, Choice, Hit, Queues
from ucm_adapt.vllm.planner.rates.link import Link, PendingRead
from ucm_adapt.vllm.planner.rates.prefill_rate import PrefillRate
from ucm_adapt.vllm.planner.rates.speed_checks import SpeedChecks

# A layerwise load cannot be timed, so one long load in this many seconds goes as whole blocks.
_UNTIMED_S = 60.0
# Ending a load takes a few steps.
_NOTICE_S = 1.0


class PolicyOptions(NamedTuple):
    """The launch's sizes, as the policy needs them."""

    pool_blocks: int
    in_flight_tokens: int  # the most that a worker asks storage for at once
    may_prefetch: bool = False


class Offer(NamedTuple):
    """How much of a hit to load."""

    hit: Hit
    end: int
    is_speed_check: bool = False  # it is not expected to pay

    @property
    def load(self) -> Hit:
        return self.hit.up_to(self.end)


@dataclass
class _Load:
    """A load whose request has yet to run."""

    hit: Hit  # it ends where the request is expected to start computing
    pool_blocks: int  # that it holds while it waits for the workers
    kept_until: float  # it is not ended before then


class LoadPolicy:
    """Follows each load from its offer until its request runs."""

    def __init__(
        self,
        groups: Groups,
        prefill: PrefillRate,
        link: Link,
        prefills: Callable[[], Iterable[range]],
        options: PolicyOptions,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`prefills` gives the positions that the running requests have yet to prefill."""
        self._groups = groups
        self._prefill = prefill
        self._link = link
        self._prefills = prefills
        self._options = options
        self._clock = clock
        self._choice = Choice(groups, prefill, link)
        self._speed_checks = SpeedChecks(options.may_prefetch, clock)
        self._loads: dict[str, _Load] = {}  # by request id
        self._deferred: set[str] = set()  # the requests that wait for their share of the pool
        self._is_pool_full = False  # in this step
        self._next_timed_load = 0.0

    @property
    def has_rates(self) -> bool:
        return self._link.is_known and self._prefill.is_known

    # One request's way.

    def is_deferred(self, request_id: str) -> bool:
        """Whether `offer` would give None. This spares the caller working out the hit again."""
        return self._is_pool_full and request_id in self._deferred

    def offer(self, hit: Hit, next_prompt: int = 0) -> Offer | None:
        """Returns None if the request has to wait, since other loads hold too much of the pool.

        `next_prompt` is the length of the request that is next in the queue.
        """
        offer = Offer(hit, self._choice.paying_end(hit, self._queues(hit, next_prompt)))
        if offer.end == hit.end:
            offer = Offer(hit, self._choice.measuring_end(hit))
        elif (
            not self._speed_checks.are_prefetches
            and self._link.is_idle
            and self._speed_checks.is_due()
        ):
            offer = Offer(hit, hit.end, is_speed_check=True)
        if self._has_room(offer.load):
            return offer
        # Later loads wait too, or short ones could keep a long one waiting for ever.
        self._is_pool_full = True
        self._deferred.add(hit.request_id)
        return None

    def allows_layerwise(self, offer: Offer) -> bool:
        """The whole batch waits for a layerwise load, and it can be neither timed nor ended."""
        load = offer.load
        if offer.is_speed_check or offer.end < offer.hit.end:
            return not any(load.blocks.values())
        if self._choice.paying_end(load, Queues()) < load.end:
            return False
        is_long = load.end - load.in_memory >= self._options.in_flight_tokens
        return not is_long or self._clock() < self._next_timed_load

    def on_started(self, load: Hit, is_speed_check: bool = False) -> None:
        """A load has started, and its request waits for it."""
        now, patience = self._clock(), 0.0
        if is_speed_check:
            patience = MARGIN * self._prefill.seconds(0, self._options.in_flight_tokens)
            self._speed_checks.on_started(patience)
        self._loads[load.request_id] = _Load(load, self._pool_blocks(load), now + patience)
        if load.end - load.in_memory >= self._options.in_flight_tokens:
            self._next_timed_load = now + _UNTIMED_S

    def on_arrived(self, request_id: str) -> None:
        """The request's load has ended, in whatever way."""
        if (load := self._loads.get(request_id)) is not None:
            load.pool_blocks = 0

    def remove(self, request_id: str) -> None:
        """The request runs or has gone."""
        self._loads.pop(request_id, None)
        self._deferred.discard(request_id)

    # Prefetches.

    def prefetch_end(self, hit: Hit, tokens_ahead: Iterable[range]) -> int:
        """How far to prefetch for a request that is queued behind these prefills."""
        if not self.has_rates:
            return hit.end
        queues = self._queues(hit)
        compute_s = queues.compute_s + self._compute_s(tokens_ahead)
        return self._choice.paying_end(hit, queues._replace(compute_s=compute_s))

    def speed_check_tokens(self, declined: Hit) -> int:
        """How many tokens of a declined hit to prefetch all the same."""
        if not (
            self._speed_checks.are_prefetches and self._link.is_idle and self._speed_checks.is_due()
        ):
            return 0
        tokens = self._options.in_flight_tokens
        check = declined.up_to(declined.in_memory + tokens)
        self._speed_checks.on_started(self._link.cost(check.blocks).likely)
        return tokens

    # Each step.

    def end_step(self) -> list[str]:
        """Returns the requests whose loads should end now, keeping what has come."""
        self._is_pool_full = False
        if not (self._loads and self.has_rates) or self._link.is_idle:
            return []
        ended, ahead, reads = [], Queues(self._ready_s()), list(self._link.queue())
        for read in reads:
            load = self._loads.get(read.request_id)
            if load is not None and self._is_behind(load, read, ahead, read is reads[-1]):
                ended.append(read.request_id)
                load.hit = load.hit.up_to(self._kept_if_ended(load.hit, read))
                ahead = ahead._replace(compute_s=ahead.compute_s + self._rest_s(load.hit))
            else:
                ahead = self._after(ahead, read)
        return ended

    def _is_behind(self, load: _Load, read: PendingRead, ahead: Queues, is_last: bool) -> bool:
        hit = load.hit
        if hit.is_handoff or self._choice.is_short(hit) or self._clock() < load.kept_until:
            return False
        compute_s = self._prefill.seconds(self._kept_if_ended(hit, read), hit.end)
        # A load that holds up no other read may as well go on until the engine is about to be free.
        if is_last and ahead.compute_s > max(compute_s, _NOTICE_S):
            return False
        return self._choice.is_late(read.cost.at_best, compute_s, ahead)

    def _kept_if_ended(self, hit: Hit, read: PendingRead) -> int:
        if not self._groups.is_single_full_attention:
            return hit.start
        return hit.end - int(read.share * (hit.end - hit.in_memory))

    def _queues(self, hit: Hit, next_prompt: int = 0) -> Queues:
        """The work that is ahead of a load which starts now, or shares an earlier read."""
        if not self.has_rates or not any(hit.blocks.values()):
            return Queues()
        ahead = Queues(self._ready_s())
        for read in self._link.queue():
            if read.request_id == hit.request_id or read.first_chunk == hit.first_chunk:
                break
            ahead = self._after(ahead, read)
        # vLLM asks about no request while it has a prefill to run. So without prefetches, the link
        # and the engine work together only if this request lets the next one go first. It does
        # so only for a request whose prompt is at most as long as its own.
        if (
            not (self._options.may_prefetch or self._loads)
            and next_prompt <= hit.prompt - hit.start
        ):
            return ahead._replace(compute_s=ahead.compute_s + self._prefill.seconds(0, next_prompt))
        return ahead

    def _after(self, ahead: Queues, read: PendingRead) -> Queues:
        """The queues with one more read and, if that is a load, the rest of its prompt."""
        reads = ahead.reads.plus(read.cost)
        if (load := self._loads.get(read.request_id)) is None:
            return ahead._replace(reads=reads)
        return Queues(ahead.compute_s + self._rest_s(load.hit), reads)

    def _ready_s(self) -> float:
        """The time of the prefills that wait for nothing but the engine."""
        arrived = [load for id_, load in self._loads.items() if not self._link.is_reading(id_)]
        return self._compute_s(self._prefills()) + sum(self._rest_s(load.hit) for load in arrived)

    def _rest_s(self, hit: Hit) -> float:
        return self._prefill.seconds(hit.end, hit.prompt)

    def _compute_s(self, prefills: Iterable[range]) -> float:
        return sum(self._prefill.seconds(tokens.start, tokens.stop) for tokens in prefills)

    def _has_room(self, load: Hit) -> bool:
        """Loads that wait for storage may hold half of the pool, and one always may."""
        if load.is_handoff or self._choice.is_short(load):
            return True
        held = sum(each.pool_blocks for each in self._loads.values())
        fits = held + self._pool_blocks(load) <= self._options.pool_blocks // 2
        return not held or (fits and not self._is_pool_full)

    def _pool_blocks(self, load: Hit) -> int:
        needed = ((group, group.needed_blocks(load.end)) for group in self._groups)
        return sum(at.stop - max(at.start, load.start // g.block_tokens) for g, at in needed)
