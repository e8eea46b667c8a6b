"""The counters of one stage of a store, and of its collector."""

from typing import NamedTuple


class StageStats(NamedTuple):
    """Totals since the store was opened, followed by three gauges.

    Loaded and dumped bytes count the KV itself, without headers and before compression.
    """

    # The blocks that this stage was asked for. It is not asked for those that an earlier stage has.
    lookup_blocks: int = 0
    lookup_hits: int = 0
    # The blocks that this stage served. A block that is loaded part by part counts once, when its
    # first part is loaded.
    loaded_blocks: int = 0
    loaded_bytes: int = 0
    # The blocks that this stage stored. A shared stage does not count those that it already had.
    dumped_blocks: int = 0
    dumped_bytes: int = 0
    damaged_blocks: int = 0
    errors: int = 0  # The operations for which storage reported an error.
    # 0 if unknown. For the Posix stage, this is the estimate by which eviction keeps the capacity.
    used_bytes: int = 0
    capacity_bytes: int = 0  # 0 if unknown or unlimited.
    stalled: int = 0  # 1 if the stage was `State.STALLED` when its health was last checked.


class CollectorStats(NamedTuple):
    """What this process has removed as the collector, followed by two gauges for the whole store.

    The totals count files, because a file's name and size do not say how many blocks it holds.
    """

    evicted_files: int = 0
    evicted_bytes: int = 0
    expired_files: int = 0
    # The size that the store is kept at, or 0 if unknown. This is the smallest capacity of the
    # servers that share the store, or less if the disk has no room for that.
    limit_bytes: int = 0
    disk_limit_bytes: int = 0  # Equal to `limit_bytes` if the disk sets it, and otherwise 0.
