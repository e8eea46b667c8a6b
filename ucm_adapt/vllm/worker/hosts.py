"""Counts the workers that draw on the same host memory as this one."""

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
    """The first call is collective. No flag says where Ray has put the ranks, so they are asked."""
    from vllm.distributed.parallel_state import get_world_group

    ranks = _neighbours(get_world_group())
    if parallel.data_parallel_size > 1:  # the world spans the engines
        return ranks
    # A dense model's data-parallel engines each have a world of their own. Only the local index
    # shows that others share the host.
    return ranks * int((parallel.data_parallel_rank_local or 0) + 1)


def memory_identity() -> tuple[object, ...]:
    """Containers have names of their own, but share the kernel's memory unless they are limited."""
    kernel = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
    if host_memory.memory_limit() >= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return (kernel,)
    if not _CONTROL_GROUPS.exists():
        return (kernel,)
    top = _CONTROL_GROUPS.stat()  # in a container, its own group
    return (kernel, top.st_dev, top.st_ino)


@functools.lru_cache(maxsize=1)
def _neighbours(world: GroupCoordinator) -> int:
    own = memory_identity()
    identities = [own] * world.world_size
    if len(identities) > 1:
        torch.distributed.all_gather_object(identities, own, group=world.cpu_group)
    return identities.count(own)
