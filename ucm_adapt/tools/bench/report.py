"""The results of `ucm-adapt bench` for one directory, as text or JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

from ucm_adapt import tables
from ucm_adapt.log import printable
from ucm_adapt.tools.bench.workload import Workload

# For each of the store's operations, what the raw files do in its place.
_BASELINES = {
    "dump": "write",
    "cold load": "read",
    "warm load": "read from the page cache",
    "lookup": "stat",
}


class Timing(NamedTuple):
    """The median seconds that one operation took for all blocks, in the store and on raw files."""

    operation: str
    store_s: float
    raw_s: float

    @property
    def speed_ratio(self) -> float:
        """The store's speed divided by that of the raw files. Above 1, the store is faster."""
        return self.raw_s / self.store_s


@dataclass(frozen=True)
class Report:
    """The timings of one directory, with the workload and the kind of I/O that gave them."""

    directory: str
    workload: Workload
    rounds: int
    direct_io: bool
    timings: list[Timing]

    def as_text(self) -> str:
        workload = self.workload
        title = (
            f"{printable(self.directory)}: {workload.blocks} blocks of "
            f"{workload.block_label} in {workload.fragments} fragments, "
            f"{workload.chunk_blocks} to a chunk, "
            f"{'direct' if self.direct_io else 'buffered'} I/O, median of {self.rounds}"
        )
        rows = [["", "store", "raw", "speed", "raw is"]]
        for timing in self.timings:
            store, raw = (self._cell(timing.operation, s) for s in (timing.store_s, timing.raw_s))
            ratio = f"{timing.speed_ratio:.2f}x"
            rows.append([timing.operation, store, raw, ratio, _BASELINES[timing.operation]])
        return f"{title}\n\n{tables.plain(rows, right_aligned=(1, 2, 3))}"

    def as_json(self) -> str:
        results = {
            timing.operation.replace(" ", "_"): {
                "store": self._rates(timing.operation, timing.store_s),
                "raw": self._rates(timing.operation, timing.raw_s),
                "speed_ratio": timing.speed_ratio,
            }
            for timing in self.timings
        }
        settings = {**asdict(self.workload), "rounds": self.rounds, "direct_io": self.direct_io}
        return json.dumps({"directory": self.directory, **settings, "results": results}, indent=2)

    def _rates(self, operation: str, seconds: float) -> dict[str, float]:
        if operation == "lookup":
            return {"seconds": seconds, "us_per_block": seconds / self.workload.blocks * 1e6}
        return {"seconds": seconds, "gb_per_s": self.workload.size / seconds / 1e9}

    def _cell(self, operation: str, seconds: float) -> str:
        rates = self._rates(operation, seconds)
        if operation == "lookup":
            return f"{rates['us_per_block']:.2f} us/block"
        return f"{rates['gb_per_s']:.3f} GB/s"
