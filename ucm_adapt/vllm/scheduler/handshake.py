"""Checks the workers' handshakes, and works out the planner's options from them and the launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm_adapt.config import Settings
from ucm_adapt.errors import ConfigError, UnsupportedError
from ucm_adapt.log import logger
from ucm_adapt.store import markers
from ucm_adapt.vllm.metadata import Handshake
from ucm_adapt.vllm.planner.groups import GroupKind, Groups
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.startup import layerwise, outputs, support

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler


def verified_ranks(
    handshakes: Sequence[Handshake], config: VllmConfig, settings: Settings
) -> list[Handshake]:
    """The handshakes in order of rank. Raises unless every worker shares our directories."""
    if not all(isinstance(handshake, Handshake) for handshake in handshakes):
        raise UnsupportedError(
            "MultiConnector gave us another child's handshake; "
            "set ENABLE_UCM_PATCH=1, which keeps them apart"
        )
    by_rank = {each.rank: each for own in handshakes for each in (own, *own.peers)}
    ranks = [by_rank[rank] for rank in sorted(by_rank)]
    # Every rank's marker files are collected before we raise, so that none is left behind.
    unseen = [
        (rank.rank, root)
        for rank in ranks
        for root in markers.collect_markers(settings.store, rank.markers)
    ]
    if unseen:
        worker, root = unseen[0]
        raise ConfigError(
            f"{settings.store.origin}: the scheduler cannot see what worker {worker} wrote in "
            f'"{root}"; mount one shared directory there on every host'
        )
    heard = [rank.rank for rank in ranks]
    if heard != list(range(support.ranks_of_a_model(config.parallel_config))):
        raise UnsupportedError(f"expected one worker for each rank, but heard from {heard}")
    return ranks


def require_supported_groups(groups: Groups, ranks: Sequence[Handshake]) -> None:
    """Refuses what only the cache groups that vLLM has really built can show."""
    if not groups.is_single_full_attention:
        support.require_hybrid_recovery()
    if groups.recurrent and _has_draft(ranks):
        support.require_sound_states_with_a_draft()
    if any(group.kind is GroupKind.REPLAYED_WINDOW for group in groups.all):
        logger.warning(
            "vLLM only approximates this model's sliding window after a hit, in its own prefix "
            "cache and in ours, so a hit can change an answer; add --no-swa-bounded-replay to "
            "cache the window instead"
        )


def planner_options(
    config: VllmConfig,
    settings: Settings,
    engine: Scheduler,
    groups: Groups,
    ranks: Sequence[Handshake],
    earlier_siblings: Sequence[PlannerOptions],
) -> PlannerOptions:
    """`earlier_siblings` are the options of our connectors before this one in a MultiConnector."""
    role, store = config.kv_transfer_config, settings.store
    if not store.is_shared and role.is_kv_producer != role.is_kv_consumer:
        logger.warning("a %s can hand nothing over: store_pipeline is only Cache", role.kv_role)
    # Only one sibling takes each part in a handoff, since vLLM crashes if two children of a
    # MultiConnector put the same key in an answer.
    produces = role.is_kv_producer and not any(each.names_last_block for each in earlier_siblings)
    consumes = role.is_kv_consumer and not any(each.handoff_timeout for each in earlier_siblings)
    return PlannerOptions(
        ranks=len(ranks),
        has_prefix_cache=config.cache_config.enable_prefix_caching,
        may_save=role.is_kv_producer,
        may_prefetch=store.has_memory_tier and store.is_shared,
        layerwise=_loads_layerwise(config, settings, engine, groups, ranks),
        draft_tokens=config.num_speculative_tokens,
        lookahead=max(rank.lookahead for rank in ranks),
        has_memory_tier=store.has_memory_tier,
        names_last_block=produces and store.is_shared,
        only_prefills=not role.is_kv_consumer,
        handoff_timeout=settings.handoff_timeout_ms / 1000 if consumes and store.is_shared else 0,
        keeps_states_inside_blocks=_keeps_states_inside_blocks(engine, groups),
        uses_chunks=True,
        always_loads=settings.load_policy == "always",
        only_decodes=not role.is_kv_producer,
        parallel_transfers=store.posix_data_trans_concurrency,
        transfer_timeout=store.timeout_ms / 1000,
        scheduled_tokens=config.max_in_flight_tokens,
    )


def _loads_layerwise(
    config: VllmConfig,
    settings: Settings,
    engine: Scheduler,
    groups: Groups,
    ranks: Sequence[Handshake],
) -> bool:
    """Whether `use_layerwise` is set and can be honoured. If it cannot be, the log says why."""
    if not settings.use_layerwise:
        return False
    has_draft = _has_draft(ranks)
    reasons = layerwise.obstacles(settings, has_states=bool(groups.recurrent), has_draft=has_draft)
    if layers := [rank.layer_without_hook for rank in ranks if rank.layer_without_hook]:
        reasons.append(f"the layer {min(layers)} has no hook")
    if _keeps_states_inside_blocks(engine, groups):
        # vLLM then copies cached states to other blocks, which we could not evict after a failure.
        reasons.append("vLLM's hits can end inside a block")
    if outputs.returns_routing(config):
        # It would keep those of a pass that we throw away, and give them to later requests.
        reasons.append("vLLM keeps each token's routed experts")
    if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        # vLLM chose the graphs in another process, where the flags alone ruled layerwise loads out.
        reasons.append("full CUDA graphs replay the layers without their hooks")
    if reasons:
        logger.warning("loading whole blocks in spite of use_layerwise: %s", reasons[0])
    return not reasons


def _has_draft(ranks: Sequence[Handshake]) -> bool:
    return any("draft_weights" in rank.fields for rank in ranks)


def _keeps_states_inside_blocks(engine: Scheduler, groups: Groups) -> bool:
    # Under DCP, an attention block spans more tokens than a state's block. vLLM can then keep a
    # state in the middle of an attention block, where none of our hits can end.
    is_lengthened = engine.dcp_world_size > 1
    return any(
        engine.hash_block_size < (groups.alignment if is_lengthened else group.block_tokens)
        for group in groups.recurrent
    )
