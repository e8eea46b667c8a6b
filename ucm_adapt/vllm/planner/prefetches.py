"""Has the workers read files into their memory tiers for the requests that are next in line."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping

from ucm_adapt.vllm.messages import Hint
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.load_choices import LoadChoices
from ucm_adapt.vllm.planner.lookups import Lookups
from ucm_adapt.vllm.planner.rates.choice import Hit
from ucm_adapt.vllm.planner.request_state import RequestState

# How many requests at the front of the queue have their blocks prefetched.
PREFETCH_AHEAD = 4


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

    def on_declined(self, request: RequestState, hit: Hit, load_end: int) -> None:
        """The request computes its hit from `load_end`, so its prefetch is only in the way."""
        self._cancelled.append(request.id)
        if load_end <= hit.in_memory and (tokens := self._choices.probe_tokens(hit)):
            unread = self._choices.unread(request, hit.end)
            first = {
                g: at[: -(-tokens // self._groups[g].block_tokens)] for g, at in unread.items()
            }
            # Under another name than its request's, it is not cancelled when that finishes.
            self._start(f"probe for {request.id}", request, first)

    def take(self, requests: Mapping[str, RequestState]) -> tuple[list[Hint], list[str]]:
        """The prefetches to start in this step, and the requests whose prefetches to cancel."""
        tokens_ahead: list[range] = []
        for request_id, end in list(itertools.islice(self._ends.items(), PREFETCH_AHEAD)):
            request = requests[request_id]
            if end is None and request_id not in self._about_to_load:
                end = self._ends[request_id] = self._prefetch(request, tokens_ahead)
            tokens_ahead.append(range(end or request.local_hit, len(request.inputs.tokens)))
        self._about_to_load.clear()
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
        self._start(request.id, request, unread)
        return end if unread or end == hit else None

    def _start(self, name: str, request: RequestState, unread: dict[int, range]) -> None:
        if unread and (lookup := request.lookup.best) is not None:
            runs = [lookup.run(group, at, [], time.time_ns()) for group, at in unread.items()]
            self._planned += [Hint(name, run) for run in runs]
            self._choices.on_prefetch_started(name, runs[0].hashes[0], unread)
