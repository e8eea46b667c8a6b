"""How much host memory the Cache stage may take."""

from __future__ import annotations

from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.store.config.settings import GIB, StoreConfig

DEFAULT_SHARE = 1 / 4  # of the limit, for all ranks together
DEFAULT_MOST = 16 * GIB  # for one rank: pinning takes time at every start
SAFE_SHARE = 4 / 5


def cache_bytes(config: StoreConfig, ranks: int, root: Path = Path("/")) -> int:
    """The size of one rank's cache, where `ranks` processes, or one for each GPU, have one."""
    limit = memory_limit(root)
    if config.cache_buffer_capacity_gb is None:
        gpus = len(list(root.glob("dev/nvidia[0-9]*")))
        return min(int(limit * DEFAULT_SHARE / max(ranks, gpus)), DEFAULT_MOST)
    wanted, most = int(config.cache_buffer_capacity_gb * GIB), int(limit * SAFE_SHARE / ranks)
    if wanted > most:
        logger.warning(
            "cache_buffer_capacity_gb is lowered from %g to %.1f: %d ranks share %.1f GiB",
            *(config.cache_buffer_capacity_gb, most / GIB, ranks, limit / GIB),
        )
    return min(wanted, most)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of our control groups, of either version."""
    total = next(
        line for line in _lines(root / "proc/meminfo") if line.startswith("MemTotal:")
    ).split()[1]
    limits = [int(total) * 1024]
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # In a container the group's own files may be at the mount's top.
        for each in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            limits += [int(value) for value in _lines(mount / each / name) if value.isdigit()]
    return min(limits)


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []
