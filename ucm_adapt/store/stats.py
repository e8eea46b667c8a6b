"""What one stage of a store has done."""

from typing import NamedTuple


class StageStats(NamedTuple):
    """Totals since the store was opened, and three gauges. Bytes moved are KV, before encoding."""

    lookup_blocks: int = 0  # asked of this stage, which is not asked what an earlier one has
    lookup_hits: int = 0
    loaded_blocks: int = 0  # that this stage held; one loaded part by part counts with its first
    loaded_bytes: int = 0
    dumped_blocks: int = 0  # stored here; a shared stage skips those that it already has
    dumped_bytes: int = 0
    damaged_blocks: int = 0
    errors: int = 0  # operations that storage failed
    used_bytes: int = 0  # 0 if unknown; for a directory, the estimate that enforces its capacity
    capacity_bytes: int = 0  # 0 if unknown or unlimited
    stalled: int = 0  # 1 if it was given up when its health was last checked
