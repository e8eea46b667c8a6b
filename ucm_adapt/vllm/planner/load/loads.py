"""Plans the loads, and makes requests with a common prefix share one."""

from __future__ import annotations

from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.vllm.messages import Load, Shortfall
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.pool import BlockPool
from ucm_adapt.vllm.planner.request_state import RequestState


class Loads:
    """The owner of each request's `LoadState`.

    If fifty requests start with one stored prefix, the first of them is the *leader* and loads it.
    The others wait until the leader runs, and then find the prefix in vLLM's own prefix cache.
    """

    def __init__(
        self, groups: Groups, pool: BlockPool, has_prefix_cache: bool, metrics: Metrics
    ) -> None:
        self._groups = groups
        self._pool = pool
        self._has_prefix_cache = has_prefix_cache
        self._metrics = metrics
        # The hash at each boundary that is being loaded, and the request that loads it.
        self._leader_by_hash: dict[bytes, RequestState] = {}
        self._hashes_by_leader: dict[RequestState, list[bytes]] = {}
        self._planned: list[Load] = []

    def loadable_tokens(self, request: RequestState, hit: int) -> int | None:
        """How many tokens of the hit to load after the local hit, or None to wait for a leader."""
        # vLLM needs a token to sample from, so even a whole hit leaves it the last one.
        end = min(hit, len(request.inputs.tokens) - 1)
        if end <= request.local_hit or request.load.ended_at is not None:
            return 0
        # A local hit that ends inside a block shares that block, so we must not write to it.
        if request.local_hit % self._groups.alignment:
            return 0
        return None if self._waits_for_leader(request) else end - request.local_hit

    def start(self, request: RequestState, tokens: int, layerwise: bool) -> Load:
        """Plans the load of `tokens` into the blocks that vLLM has allocated for them."""
        groups, start, end = self._groups, request.local_hit, request.local_hit + tokens
        runs, lookup = [], request.lookup.best
        assert lookup is not None  # vLLM takes only a match that a lookup has found
        for group in groups:
            needed = group.needed_blocks(end)
            if positions := range(max(needed.start, start // group.block_tokens), needed.stop):
                ids = self._pool.table(request.id, group.index, positions.start, needed.stop)
                runs.append(lookup.run(group.index, positions, ids, request.used_at_ns))
        all_or_nothing = not groups.is_single_full_attention
        load = Load(request.id, runs, request.lora_key, layerwise, all_or_nothing)
        request.load.latest, request.load.end = load, end
        self._planned.append(load)
        if self._has_prefix_cache:
            size = groups.alignment
            hashes = request.chain.of(size, start // size, end // size)
            self._hashes_by_leader[request] = hashes
            self._leader_by_hash.update(dict.fromkeys(hashes, request))
        return load

    def add_working_states(self, request: RequestState, step_end: int) -> None:
        """Makes a layerwise load put each state in the block that the first step works in, too.

        vLLM copies the state to that block itself, but it does so before it lets the load start,
        when there is nothing to copy yet.
        """
        load = request.load.latest
        if load is None or not load.layerwise:
            return
        for index, run in enumerate(load.runs):
            group = self._groups[run.group]
            if group in self._groups.recurrent:
                position = (step_end - 1) // group.block_tokens
                ids = self._pool.table(request.id, run.group, position, position + 1)
                run.block_ids.extend(ids)
                run.hashes.append(run.hashes[-1])
                load.runs[index] = run._replace(spans=[*run.spans, run.spans[-1]])

    def on_shortfall(self, request: RequestState, shortfall: Shortfall) -> None:
        """One rank could not load some blocks, so vLLM computes the request from there."""
        load = request.load.latest
        if load is not None and not request.load.has_failed:  # only the first rank's is counted
            loses_all = load.all_or_nothing or load.layerwise
            kept = 0 if loses_all else min(shortfall.values()) - load.runs[0].use.depth
            self._metrics.count_recompute(sum(run.blocks for run in load.runs) - kept)
        request.load.has_failed = True

    def on_ended_early(self, request: RequestState, shortfall: Shortfall) -> None:
        """One rank has ended the load as we asked. Its followers still wait for the request."""
        if (load := request.load.latest) is None:
            return
        run = load.runs[0]
        block_tokens = self._groups[run.group].block_tokens
        kept = request.local_hit if load.all_or_nothing else shortfall[run.group] * block_tokens
        before = request.load.end if request.load.ended_at is None else request.load.ended_at
        request.load.ended_at = min(before, kept)
        self._metrics.add(catalogue.ENDED_TOKENS, before - request.load.ended_at)

    def give_up(self, request: RequestState) -> None:
        """vLLM has dropped what was loaded for the request, which now computes it."""
        request.load.has_failed = True

    def stop(self, request: RequestState) -> None:
        """The request runs or has gone, so its followers need wait no longer."""
        for block in self._hashes_by_leader.pop(request, ()):
            if self._leader_by_hash.get(block) is request:
                del self._leader_by_hash[block]
        request.load.leader = request.load.ended_at = None

    def take(self) -> list[Load]:
        """The loads that were planned since the last call."""
        planned, self._planned = self._planned, []
        return planned

    def _waits_for_leader(self, request: RequestState) -> bool:
        """Whether another request is loading the first block that this one lacks.

        A request whose leader has failed takes no other leader. Otherwise the followers of a
        damaged block would become the leader, and fail, one after another.
        """
        state = request.load
        if state.leader is not None and state.leader.load.has_failed:
            return False
        size = self._groups.alignment
        position = request.local_hit // size
        state.leader = self._leader_by_hash.get(request.chain.of(size, position, position + 1)[0])
        return state.leader is not None and not state.leader.load.has_failed
