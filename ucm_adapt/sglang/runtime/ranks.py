"""Tells a rank its place among the server's ranks, and runs start-up steps on all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from sglang.srt.distributed.parallel_state import get_world_group
from sglang.srt.layers.dp_attention import is_dp_attention_enabled

from ucm_adapt.errors import UcmError
from ucm_adapt.sglang.runtime.launch import launch_of, resolved
from ucm_adapt.sglang.shards import Place

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

_Result = TypeVar("_Result")


def gather(step: Callable[[], _Result]) -> list[_Result]:
    """Runs `step` on this rank, and returns the results of all the ranks, in their order.

    This is a collective call. If `step` raises on one rank, every rank raises, since the others
    would otherwise wait for that rank for ever.
    """
    group = get_world_group().cpu_group
    answers: list[Any] = [None] * torch.distributed.get_world_size(group)
    try:
        result = step()
    except Exception as error:
        torch.distributed.all_gather_object(answers, (None, f"{error}"), group=group)
        raise
    torch.distributed.all_gather_object(answers, (result, None), group=group)
    for rank, (_, problem) in enumerate(answers):
        if problem is not None:
            raise UcmError(f"ucm-adapt cannot start on rank {rank}: {problem}")
    return [result for result, _ in answers]


def is_first() -> bool:
    """Whether this is rank 0, which logs for all the ranks and chooses their namespace."""
    return bool(get_world_group().rank_in_group == 0)


def place_of(config: HiCacheStorageConfig) -> Place:
    """Returns this rank's place among the ranks that serve the same requests."""
    tensor_ranks = resolved().attention_ranks
    return Place(
        # Without data-parallel attention, `tp_rank` counts through the context ranks too.
        tensor_rank=config.tp_rank % tensor_ranks,
        tensor_ranks=tensor_ranks,
        context_rank=config.attn_cp_rank,
        context_ranks=config.attn_cp_size,
        stage=config.pp_rank,
    )


def leads_attention() -> bool:
    """Whether this is the first of the ranks that serve the same requests."""
    world, flags = get_world_group(), resolved()
    is_in_first_stage = world.rank_in_group < world.world_size // flags.pipeline_ranks
    in_one_stage = flags.attention_ranks * flags.prefill_context_ranks
    return bool(is_in_first_stage and world.rank_in_group % in_one_stage == 0)


def on_this_host(scheduler: Scheduler) -> int:
    """Returns how many of the server's ranks share this host, and so its memory."""
    launch = launch_of(scheduler)
    # Without data-parallel attention, each replica has a process group of its own, so `world_size`
    # counts the ranks of one replica only.
    replicas = 1 if is_dp_attention_enabled() else launch.replicas
    return max(1, int(replicas * get_world_group().world_size // launch.hosts))
