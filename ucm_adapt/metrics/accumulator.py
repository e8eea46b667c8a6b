"""Accumulates metrics between two exports.

Recording a value costs a dictionary update and needs no library, so an engine can afford it in
every step.
"""

from __future__ import annotations

import math
from typing import TypedDict

from ucm_adapt.metrics import catalogue


class Snapshot(TypedDict):
    """What has happened since the previous snapshot, by metric name.

    A snapshot holds only plain values, so that any engine can send it between its processes.
    """

    counts: dict[str, float]  # the increase of each counter
    samples: dict[str, list[float]]  # the new observations of each histogram
    levels: dict[str, dict[str, float]]  # the value of each gauge, for each source that measures it


class Metrics:
    """Counters, histograms and gauges that wait to be exported.

    Only one thread at a time may use the object. Its owner has to call `take` regularly, because
    the histograms' samples pile up until then.
    """

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self._samples: dict[str, list[float]] = {}
        self._gauges: dict[str, dict[str, float]] = {}
        self._gauges_changed = False

    def __bool__(self) -> bool:
        """Whether `take` would return a snapshot."""
        return bool(self._counts or self._samples or self._gauges_changed)

    def add(self, counter: str, amount: float = 1) -> None:
        if amount:
            self._counts[counter] = self._counts.get(counter, 0) + amount

    def observe(self, histogram: str, value: float) -> None:
        self._samples.setdefault(histogram, []).append(value)

    def set(self, gauge: str, source: str, value: float) -> None:
        """Sets the gauge's value for one `source`, such as one rank's store."""
        levels = self._gauges.setdefault(gauge, {})
        self._gauges_changed |= levels.get(source) != value
        levels[source] = value

    def level(self, gauge: str) -> float | None:
        """Returns the value that an export would show, or None if no source has set the gauge."""
        _, aggregate = catalogue.GAUGES[gauge]
        return aggregate(self._gauges[gauge].values()) if gauge in self._gauges else None

    def count_prompt(self, tokens: int, local: int, external: int, block_tokens: int) -> None:
        """Counts a prompt. The engine has `local` of its tokens, and the store `external` more."""
        self.count_query(tokens, local, block_tokens)
        self.observe(catalogue.HIT_RATES, external / max(tokens, 1))
        self.count_hit(external, block_tokens)

    def count_query(self, tokens: int, local: int, block_tokens: int) -> None:
        """Counts a prompt and its local hit, while its hit in the store is not yet known."""
        self.add(catalogue.QUERY_TOKENS, tokens)
        self.add(catalogue.LOCAL_HIT_TOKENS, local)
        self.add(catalogue.QUERY_BLOCKS, tokens // block_tokens)
        self.add(catalogue.LOCAL_HIT_BLOCKS, local // block_tokens)

    def count_hit(self, tokens: int, block_tokens: int) -> None:
        """Counts the hit in the store of a prompt that is counted separately."""
        self.add(catalogue.HIT_TOKENS, tokens)
        self.add(catalogue.HIT_BLOCKS, math.ceil(tokens / block_tokens))

    def count_lookup(self, seconds: float, failed: bool = False) -> None:
        self.observe(catalogue.LOOKUP_MS, seconds * 1e3)
        self.add(catalogue.LOOKUP_ERRORS, int(failed))

    def count_load(self, blocks: int, size: int, seconds: float) -> None:
        """Counts a load that delivered `blocks` blocks, of `size` bytes in all."""
        self.add(catalogue.LOAD_BLOCKS, blocks)
        self.add(catalogue.LOAD_BYTES, size)
        self.observe(catalogue.LOAD_MS, seconds * 1e3)

    def count_recompute(self, blocks: int) -> None:
        """Counts a load that fell short, so that the engine computes `blocks` blocks of its hit."""
        self.add(catalogue.FAILED_LOADS)
        self.add(catalogue.RECOMPUTED_BLOCKS, blocks)

    def count_save(self, blocks: int, size: int, seconds: float, dropped: int = 0) -> None:
        """Counts a save that stored `blocks` blocks, of `size` bytes in all, and lost `dropped`."""
        self.add(catalogue.SAVE_BLOCKS, blocks)
        self.add(catalogue.SAVE_BYTES, size)
        self.count_dropped(dropped)
        self.observe(catalogue.SAVE_MS, seconds * 1e3)

    def count_dropped(self, blocks: int) -> None:
        self.add(catalogue.DROPPED_BLOCKS, blocks)

    def merge(self, snapshot: Snapshot) -> None:
        """Adds a snapshot that another process has taken, such as a worker."""
        for name, amount in snapshot["counts"].items():
            self.add(name, amount)
        for name, values in snapshot["samples"].items():
            self._samples.setdefault(name, []).extend(values)
        for name, levels in snapshot["levels"].items():
            for source, value in levels.items():
                self.set(name, source, value)

    def take(self) -> Snapshot | None:
        """Returns what has happened since the last call, or None if nothing has.

        If any gauge has changed, the snapshot has every gauge's value from every source, since the
        exporter needs them all to compute a sum or a maximum.
        """
        if not self:
            return None
        levels = self._gauges if self._gauges_changed else {}
        snapshot = Snapshot(
            counts=self._counts,
            samples=self._samples,
            levels={name: dict(by_source) for name, by_source in levels.items()},
        )
        self._counts, self._samples, self._gauges_changed = {}, {}, False
        return snapshot
