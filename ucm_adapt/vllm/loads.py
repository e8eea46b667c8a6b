"""Decides what to look up and load."""

from __future__ import annotations

import time
from collections.abc import Container, Sequence

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.store import Outcome, Partition, Store, Use
from ucm_adapt.vllm.messages import Hint, Load
from ucm_adapt.vllm.request import Tracked

# A local disk answers well within this, which spares a miss a whole engine step.
QUICK_LOOKUP_S = 0.001


class Loads:
    def __init__(
        self,
        store: Store | None,
        shards: Sequence[Partition],
        block_tokens: int,
        engine_shares_blocks: bool,
        saved_lately: Container[bytes],
        residents: Container[bytes],
    ) -> None:
        """`store` is None where blocks are kept only in the workers' memory."""
        self._residents = residents
        self._store = store
        self._shards = shards
        self._block_tokens = block_tokens
        self._engine_shares_blocks = engine_shares_blocks
        self._saved_lately = saved_lately
        self._lookups_are_quick = True
        self._loaders: dict[bytes, Tracked] = {}
        self._planned: list[Load] = []
        self._warn = ThrottledWarning()

    def look_up(self, request: Tracked, start: int = 0) -> None:
        if not request.may_load or request.load_failed:
            return
        blocks = len(request.tokens) // self._block_tokens
        request.chain.extend(request.tokens, blocks)
        hashes = request.chain.hashes
        while start < blocks and hashes[start] in self._residents:
            start += 1
        request.lookup_start = request.found = request.saved = start
        request.lookup = None
        if self._store is not None and start < blocks:
            request.lookup = self._store.lookup(self._shards, hashes[start:blocks], prefix=True)

    def offer(self, request: Tracked, local_tokens: int) -> int | None:
        """How many tokens we can load after the engine's own hit, or None to be asked again."""
        request.local_hit = local_tokens // self._block_tokens
        if not request.may_load or request.load_failed:
            return 0
        if not self._answered(request):
            return None
        while self._has_grown(request):
            self.look_up(request, request.found)
            if not self._answered(request):
                return None
        # The engine needs a token to sample from, so even a whole hit leaves it the last one.
        end = min(request.found * self._block_tokens, len(request.tokens) - 1)
        if end <= local_tokens:
            return 0
        return None if self._follows(request) else end - local_tokens

    def start(self, request: Tracked, block_ids: Sequence[int], tokens: int) -> int:
        """Plan the load of `tokens` into the request's blocks. Returns the number of blocks."""
        whole, rest = divmod(tokens, self._block_tokens)
        first, end = request.local_hit, request.local_hit + whole + bool(rest)
        hashes = request.chain.hashes[first:end]
        request.loading = range(first, end)
        request.used_at_ns = time.time_ns()
        use = Use(request.used_at_ns, first)
        self._planned.append(Load(request.id, hashes, list(block_ids[first:end]), use))
        if self._engine_shares_blocks:
            self._loaders.update(dict.fromkeys(hashes[:whole], request))
        return end - first

    def prefetch(self, request: Tracked) -> Hint | None:
        """What a request that is still queued will need from storage, once that is known."""
        if request.lookup is not None and not (request.lookup.done() and self._answered(request)):
            return None
        first = max(request.local_hit, request.lookup_start)
        return Hint(
            request.id, request.chain.hashes[first : request.found], Use(time.time_ns(), first)
        )

    def report(self, request: Tracked, good_blocks: int) -> None:
        """One rank's result. After a failure the request computes, and saves, the rest."""
        if request.loading is not None and good_blocks < len(request.loading):
            request.load_failed = True
            request.saved = min(request.saved, request.loading.start + good_blocks)

    def stop(self, request: Tracked) -> None:
        """The request runs or is gone, so its blocks are in the engine's cache or never will be."""
        if request.lookup is not None:
            request.lookup.cancel()
        for block in request.loading or ():
            if self._loaders.get(request.chain.hashes[block]) is request:
                del self._loaders[request.chain.hashes[block]]
        request.lookup = request.loading = request.leader = None

    def take(self) -> list[Load]:
        planned, self._planned = self._planned, []
        return planned

    def _answered(self, request: Tracked) -> bool:
        lookup = request.lookup
        if lookup is None:
            return True
        # The wait is counted from the lookup's start, so it cannot add up over requests or steps.
        if not lookup.wait(QUICK_LOOKUP_S * self._lookups_are_quick - lookup.elapsed()):
            return False
        self._lookups_are_quick = lookup.elapsed() <= QUICK_LOOKUP_S
        request.found = request.saved = request.lookup_start + lookup.prefix()
        request.lookup = None
        if error := lookup.error():
            self._warn(f"a lookup counts as a miss: {error}")
        elif lookup.count(Outcome.EXPIRED):
            self._warn("a lookup counts as a miss: it took longer than lookup_timeout_ms")
        return True

    def _has_grown(self, request: Tracked) -> bool:
        """Whether the block at which its lookup ended is in memory, or has been saved since."""
        hashes = request.chain.hashes
        if request.found >= len(hashes) or request.found == request.rechecked:
            return False
        missed = hashes[request.found]
        if missed not in self._saved_lately and missed not in self._residents:
            return False
        request.rechecked = request.found
        return True

    def _follows(self, request: Tracked) -> bool:
        """Wait for a request that is loading our next block: the engine will share it with us.

        Not after such a load has failed, or the followers would fail one after another.
        """
        if request.leader is not None and request.leader.load_failed:
            return False
        request.leader = self._loaders.get(request.chain.hashes[request.local_hit])
        return request.leader is not None and not request.leader.load_failed
