"""How much host memory the Cache stage may take, and how much Mooncake is lent."""

from __future__ import annotations

from pathlib import Path

from ucm_adapt.log import logger
from ucm_adapt.sizes import GIB
from ucm_adapt.store.options import StoreConfig

DEFAULT_SHARE = 1 / 4  # of the limit, for all ranks together
DEFAULT_MOST = 16 * GIB  # for one rank: pinning takes time at every start
SAFE_SHARE = 4 / 5


def cache_bytes(config: StoreConfig, ranks: int, root: Path = Path("/")) -> int:
    """The size of one rank's cache, where `ranks` processes, or one for each GPU, have one."""
    return _share("cache_buffer_capacity_gb", config.cache_buffer_capacity_gb, ranks, 0, root)


def lent_bytes(config: StoreConfig, ranks: int, cache: int, root: Path = Path("/")) -> int:
    """What one rank lends to Mooncake, beside a cache of that size."""
    if not config.uses_mooncake:
        return 0
    return _share("global_segment_size_gb", config.global_segment_size_gb, ranks, cache, root)


def _share(key: str, gib: float | None, ranks: int, taken: int, root: Path) -> int:
    limit = memory_limit(root)
    most = max(int(limit * SAFE_SHARE / ranks) - taken, 0)
    if gib is None:
        gpus = len(list(root.glob("dev/nvidia[0-9]*")))
        return min(int(limit * DEFAULT_SHARE / max(ranks, gpus)), DEFAULT_MOST, most)
    if gib * GIB > most:
        logger.warning(
            "%s is lowered from %g to %.1f: %d ranks share %.1f GiB",
            *(key, gib, most / GIB, ranks, limit / GIB),
        )
    return min(int(gib * GIB), most)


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
