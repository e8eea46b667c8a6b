"""What decode and prefill context parallelism (DCP and PCP) add to a worker's handshake."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ucm_adapt.vllm.metadata import Handshake

if TYPE_CHECKING:
    from vllm.config import ParallelConfig


def namespace_fields(parallel: ParallelConfig) -> dict[str, int]:
    """Returns the settings that say which tokens a rank's pages hold, if they are not all of them.

    These are a rank's fields, since some releases settle the interleave size only in the workers.
    """
    fields = {}
    if parallel.prefill_context_parallel_size > 1:
        fields["prefill_context_parallel_size"] = parallel.prefill_context_parallel_size
    if parallel.decode_context_parallel_size > 1:
        fields["decode_context_parallel_size"] = parallel.decode_context_parallel_size
        fields["cp_kv_cache_interleave_size"] = parallel.cp_kv_cache_interleave_size
    return fields


def with_peers(own: Handshake, parallel: ParallelConfig) -> Handshake:
    """Adds the handshakes of the other ranks in the PCP group. Under PCP it is a collective call.

    vLLM can give the scheduler just one handshake for each pipeline and tensor-parallel rank.
    """
    from vllm.distributed.parallel_state import get_pcp_group

    if parallel.prefill_context_parallel_size == 1:
        return own
    group = [own] * parallel.prefill_context_parallel_size
    torch.distributed.all_gather_object(group, own, group=get_pcp_group().cpu_group)
    return replace(own, peers=[each for each in group if each.rank != own.rank])
