"""Has the workers read files into their memory tiers for the requests that are next in line."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping

from ucm_adapt.vllm.messages import BlockRun, Hint
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.load.load_choices import LoadChoices
from ucm_adapt.vllm.planner.load.lookups import Lookups
from ucm_adapt.vllm.planner.rates.choice import Hit
from ucm_adapt.vllm.planner.request_state import RequestState

# How many requests at the front of the queue have their blocks prefetched.
PREFETCH_AHEAD = 4
# A speed check goes under this name instead of its request's, so that it outlives the request.
_SPEED_CHECK = "ucm-adapt speed check"


class Prefetches:
    """Follows the waiting requests in their order of arrival, and prefetches for each once.

    On a link that does not pay, a prefetch takes only what will arrive before its request's turn.
    """

    def __init__(self, lookups: Lookups, groups: Groups, choices: LoadChoices) -> None:
        self._lookups = lookups
        self._groups = groups
        self._choices = choices
        # By request id, in order of arrival: the token up to which it is prefetched, once it is.
        self._ends: dict[str, int | None] = {}
        self._about_to_load: set[str] = set()
        self._speed_check: list[BlockRun] = []  # it starts in this step, if no other read does
        # These two go in the next plan.
        self._planned: list[Hint] = []
        self._cancelled: list[str] = []

    def add(self, request_id: str) -> None:
        self._ends[request_id] = None

    def remove(self, request_id: str) -> None:
        self._ends.pop(request_id, None)

    def skip_in_this_step(self, request_id: str) -> None:
        """vLLM would have admitted the request but for us, so its load is about to start anyway."""
        self._about_to_load.add(request_id)

    def on_declined(self, request: RequestState, hit: Hit) -> None:
        """The request computes some of its hit, so its prefetch is only in the way."""
        self._cancelled.append(request.id)
        if tokens := self._choices.speed_check_tokens(hit):
            unread, groups = self._choices.unread(request, hit.end), self._groups
            first = {g: at[: -(-tokens // groups[g].block_tokens)] for g, at in unread.items()}
            self._speed_check = _runs(request, first)

    def take(self, requests: Mapping[str, RequestState]) -> tuple[list[Hint], list[str]]:
        """The prefetches to start in this step, and the requests whose prefetches to cancel."""
        tokens_ahead: list[range] = []
        for request_id, end in list(itertools.islice(self._ends.items(), PREFETCH_AHEAD)):
            request = requests[request_id]
            if end is None and request_id not in self._about_to_load:
                end = self._ends[request_id] = self._prefetch(request, tokens_ahead)
            tokens_ahead.append(range(end or request.local_hit, len(request.inputs.tokens)))
        self._about_to_load.clear()
        if self._speed_check and self._choices.is_link_idle:
            self._start(_SPEED_CHECK, self._speed_check)
        self._speed_check = []
        taken = self._planned, self._cancelled
        self._planned, self._cancelled = [], []
        return taken

    def _prefetch(self, request: RequestState, tokens_ahead: list[range]) -> int | None:
        """Returns how far the hit will be in memory, or None if a later step should decide."""
        if (lookup := request.lookup.current) is None:
            return 0
        if not self._lookups.is_done(request, lookup):
            return None
        hit = self._lookups.allowed_hit(request, request.lookup.best or lookup)
        end = self._choices.prefetch_end(request, hit, tokens_ahead)
        unread = self._choices.unread(request, end) if end > request.local_hit else {}
        self._start(request.id, _runs(request, unread))
        return end if unread or end == hit else None

    def _start(self, name: str, runs: list[BlockRun]) -> None:
        if runs:
            self._planned += [Hint(name, run) for run in runs]
            self._choices.on_prefetch_started(name, runs)


def _runs(request: RequestState, unread: dict[int, range]) -> list[BlockRun]:
    lookup, now = request.lookup.best, time.time_ns()
    return [lookup.run(group, at, [], now) for group, at in unread.items()] if lookup else []
