"""Counts the workers that use the same host memory, so that their memory tiers fit together."""

from __future__ import annotations

import functools
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ucm_adapt.store import host_memory

if TYPE_CHECKING:
    from vllm.config import ParallelConfig
    from vllm.distributed.parallel_state import GroupCoordinator

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


def ranks_sharing_memory(parallel: ParallelConfig) -> int:
    """Counts the workers that share this worker's host memory, itself included.

    No flag says on which hosts Ray has put the ranks, so the ranks compare their `memory_identity`.
    The first call is therefore a collective one.
    """
    from vllm.distributed.parallel_state import get_world_group

    ranks = _ranks_with_same_memory(get_world_group())
    if parallel.data_parallel_size > 1:  # The world group already spans all the engines.
        return ranks
    # With a dense model, each data-parallel engine has a world group of its own. Only its local
    # rank shows that others share the host: local rank 2 means that there are at least 3 engines.
    return ranks * int((parallel.data_parallel_rank_local or 0) + 1)


def memory_identity() -> tuple[object, ...]:
    """Returns a value that is equal for processes that draw on the same memory.

    A host name will not do: containers have names of their own, but share the kernel's memory
    unless each has a limit. So the value is the kernel's boot id, and the cgroup if it has a limit.
    """
    kernel = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
    if host_memory.memory_limit() >= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return (kernel,)
    if not _CONTROL_GROUPS.exists():
        return (kernel,)
    cgroup = _CONTROL_GROUPS.stat()  # In a container, this is the container's own cgroup.
    return (kernel, cgroup.st_dev, cgroup.st_ino)


@functools.lru_cache(maxsize=1)
def _ranks_with_same_memory(world: GroupCoordinator) -> int:
    own = memory_identity()
    identities = [own] * world.world_size
    if len(identities) > 1:
        torch.distributed.all_gather_object(identities, own, group=world.cpu_group)
    return identities.count(own)
