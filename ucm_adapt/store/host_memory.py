"""Decides how much host memory a rank takes for the memory tier, and lends to Mooncake."""

from __future__ import annotations

from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.sizes import GIB
from ucm_adapt.store.options import StoreConfig

# By default, the ranks of a host together take this share of the memory limit.
DEFAULT_SHARE = 1 / 4
# The default for one rank is capped, since pinning the memory takes time at every start.
DEFAULT_MAX_BYTES = 16 * GIB
# A configured size is lowered if the ranks together would take more than this share of the limit.
SAFE_SHARE = 4 / 5


def cache_bytes(config: StoreConfig, ranks: int, root: Path = Path("/")) -> int:
    """The size of one rank's memory tier, if `ranks` processes on this host each have one.

    With a limit of 64 GiB and 2 ranks, the default is 8 GiB. Tests replace `root`, under which
    /proc, /sys and /dev are read.
    """
    return _rank_bytes("cache_buffer_capacity_gb", config.cache_buffer_capacity_gb, ranks, 0, root)


def lent_bytes(config: StoreConfig, ranks: int, cache: int, root: Path = Path("/")) -> int:
    """The bytes that one rank lends to Mooncake, if its memory tier already takes `cache` bytes."""
    if not config.uses_mooncake:
        return 0
    return _rank_bytes("global_segment_size_gb", config.global_segment_size_gb, ranks, cache, root)


def _rank_bytes(key: str, configured_gib: float | None, ranks: int, taken: int, root: Path) -> int:
    """The bytes for the setting `key`, for a rank that has already taken `taken` bytes."""
    limit = memory_limit(root)
    allowed = max(int(limit * SAFE_SHARE / ranks) - taken, 0)
    if configured_gib is None:
        # Other servers may run on this host's other GPUs, so each GPU counts as a rank.
        gpus = len(list(root.glob("dev/nvidia[0-9]*")))
        return min(int(limit * DEFAULT_SHARE / max(ranks, gpus)), DEFAULT_MAX_BYTES, allowed)
    if configured_gib * GIB > allowed:
        logger.warning(
            "%s is lowered from %g to %.1f: %d ranks share %.1f GiB",
            *(key, configured_gib, allowed / GIB, ranks, limit / GIB),
        )
    return min(int(configured_gib * GIB), allowed)


def memory_limit(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the limits of this process's cgroups, in bytes."""
    total = next(line for line in _lines(root / "proc/meminfo") if line.startswith("MemTotal:"))
    limits = [int(total.split()[1]) * 1024]
    # A line is "2:memory:/docker/abc" in cgroup v1. In v2 it names no controller: "0::/pod/abc".
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # Every ancestor's limit applies too. And in a container, the files of the process's own
        # group may lie at the top of the mount and not under the group's path.
        own = Path(group.lstrip("/"))
        for cgroup in (own, *own.parents):
            limits += [int(value) for value in _lines(mount / cgroup / name) if value.isdigit()]
    return min(limits)


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []
