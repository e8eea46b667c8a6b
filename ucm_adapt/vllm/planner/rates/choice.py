"""Compares the time to load one hit with the time to compute it."""

from __future__ import annotations

from typing import NamedTuple

from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.rates.link import Cost, Link
from ucm_adapt.vllm.planner.rates.prefill_rate import PrefillRate

# A load is declined only if it is sure to take this many times as long, and so much longer.
MARGIN = 1.2
MIN_LOSS_S = 0.1
# A load of so few tokens goes ahead however slow the link is, unless it would queue.
SHORT_TOKENS = 512
# A part of a hit is loaded only if it saves this much, since a load costs a step or two.
_MIN_GAIN_S = 0.05
# A server that only ever hits never learns how fast it prefills. So until it has measured that, it
# computes the last `_MEASURED_TOKENS` of a hit that is long in both tokens and seconds, if it may
# well be quicker than the link. With nothing to go by, it is taken to reach `_PLAUSIBLE_RATE`.
_MEASURED_TOKENS = 1024
_LONG_TOKENS, _LONG_S = 8192, 2.0
_PLAUSIBLE_RATE = 20_000  # tokens a second


class Hit(NamedTuple):
    """The stored tokens of a request, beyond its local hit."""

    request_id: str
    start: int
    in_memory: int  # a load that ends here needs nothing from storage
    end: int
    prompt: int  # the request's length
    blocks: dict[int, int]  # for each group, how many have to come from storage
    first_chunk: bytes = b""  # the name of the first chunk that has to
    is_handoff: bool = False  # then another server has prefilled it so that this one need not

    def up_to(self, end: int) -> Hit:
        """The prefix that ends there."""
        if end >= self.end:
            return self
        share = max(end - self.in_memory, 0) / max(self.end - self.in_memory, 1)
        blocks = {group: round(count * share) for group, count in self.blocks.items()}
        return self._replace(in_memory=min(self.in_memory, end), end=end, blocks=blocks)


class Queues(NamedTuple):
    """The work that comes before a request's."""

    compute_s: float = 0  # a load costs nothing while the engine has this to do
    reads: Cost = Cost()


class Choice:
    """Every answer is "load it all" until both rates give clear evidence against that."""

    def __init__(self, groups: Groups, prefill: PrefillRate, link: Link) -> None:
        self._groups = groups
        self._prefill = prefill
        self._link = link

    def paying_end(self, hit: Hit, ahead: Queues) -> int:
        """The token up to which the hit is worth loading."""
        load = self._link.cost(hit.blocks)
        if hit.is_handoff or not load.at_best or not self._prefill.is_known:
            return hit.end
        if self.is_short(hit) and ahead.reads.at_best <= MIN_LOSS_S:
            return hit.end
        if not self.is_late(load.at_best, self._prefill.seconds(hit.in_memory, hit.end), ahead):
            return hit.end
        if self._groups.windowed:  # only the end of the hit has a window or a state
            return hit.start
        # The part that arrives while the engine is busy anyway is still a gain.
        share = min((ahead.compute_s - ahead.reads.likely) / load.likely, 1)
        end = self._whole_chunks(hit.in_memory + int(share * (hit.end - hit.in_memory)))
        return end if self._prefill.seconds(hit.in_memory, end) >= _MIN_GAIN_S else hit.in_memory

    def measuring_end(self, hit: Hit) -> int:
        """Where to end a load of the whole hit, so that what is left shows the prefill rate."""
        tokens, load_s = hit.end - hit.in_memory, self._link.cost(hit.blocks).at_best
        if hit.is_handoff or self._groups.windowed or tokens < _LONG_TOKENS or load_s < _LONG_S:
            return hit.end
        # No token is cheaper than a prompt's first.
        token_s = (
            self._prefill.seconds(0, 1) if self._prefill.has_measured(0) else 1 / _PLAUSIBLE_RATE
        )
        if load_s <= MARGIN * tokens * token_s or self._prefill.has_measured(hit.end):
            return hit.end
        return min(hit.end, self._whole_chunks(hit.prompt - _MEASURED_TOKENS))

    def is_late(self, load_s: float, compute_s: float, ahead: Queues) -> bool:
        """Whether a load clearly arrives later than the same tokens could be computed."""
        # A link that pays may still have a queue. But the store lets a short load overtake a long
        # one, and a request that computed instead would take the engine from all the others.
        if load_s <= MARGIN * compute_s:
            return False
        wait_s = ahead.reads.at_best + load_s - ahead.compute_s
        return wait_s > max(MARGIN * compute_s, compute_s + MIN_LOSS_S)

    def is_short(self, hit: Hit) -> bool:
        return hit.end - hit.in_memory <= SHORT_TOKENS

    def _whole_chunks(self, tokens: int) -> int:
        return tokens - tokens % self._groups.chunk_tokens
