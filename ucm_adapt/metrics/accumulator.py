"""Gathers snapshot between two exports. It costs a dictionary update, and needs no library."""

from __future__ import annotations

from typing import TypedDict

from ucm_adapt.metrics import catalogue


class Snapshot(TypedDict):
    """Plain values by metric name, so that any engine can carry them between its processes."""

    counts: dict[str, float]
    samples: dict[str, list[float]]
    levels: dict[str, dict[str, float]]  # and then by who measured them


class Metrics:
    """For one thread at a time. Samples pile up until they are taken."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self._samples: dict[str, list[float]] = {}
        self._levels: dict[str, dict[str, float]] = {}
        self._levels_moved = False

    def __bool__(self) -> bool:
        """Whether there is anything to take."""
        return bool(self._counts or self._samples or self._levels_moved)

    def add(self, counter: str, amount: float = 1) -> None:
        if amount:
            self._counts[counter] = self._counts.get(counter, 0) + amount

    def observe(self, histogram: str, value: float) -> None:
        self._samples.setdefault(histogram, []).append(value)

    def set(self, gauge: str, source: str, value: float) -> None:
        levels = self._levels.setdefault(gauge, {})
        self._levels_moved |= levels.get(source) != value
        levels[source] = value

    def level(self, gauge: str) -> float | None:
        """What an export would show, if any source has given a value."""
        _, fold = catalogue.GAUGES[gauge]
        return fold(self._levels[gauge].values()) if gauge in self._levels else None

    def count_prompt(self, tokens: int, local: int, external: int, block_tokens: int) -> None:
        """Of its `tokens`, the engine had `local`, and the store has the next `external`."""
        self.count_query(tokens, local, block_tokens)
        self.observe(catalogue.HIT_RATES, external / max(tokens, 1))
        self.count_hit(external, block_tokens)

    def count_query(self, tokens: int, local: int, block_tokens: int) -> None:
        """A prompt whose hit in the store is not known yet."""
        self.add(catalogue.QUERY_TOKENS, tokens)
        self.add(catalogue.LOCAL_HIT_TOKENS, local)
        self.add(catalogue.QUERY_BLOCKS, tokens // block_tokens)
        self.add(catalogue.LOCAL_HIT_BLOCKS, local // block_tokens)

    def count_hit(self, tokens: int, block_tokens: int) -> None:
        """For a prompt that has been counted without it."""
        self.add(catalogue.HIT_TOKENS, tokens)
        self.add(catalogue.HIT_BLOCKS, -(-tokens // block_tokens))

    def count_lookup(self, seconds: float, failed: bool = False) -> None:
        self.observe(catalogue.LOOKUP_MS, seconds * 1e3)
        self.add(catalogue.LOOKUP_ERRORS, int(failed))

    def count_load(self, blocks: int, size: int, seconds: float) -> None:
        """`blocks` came, with `size` bytes in all."""
        self.add(catalogue.LOAD_BLOCKS, blocks)
        self.add(catalogue.LOAD_BYTES, size)
        self.observe(catalogue.LOAD_MS, seconds * 1e3)

    def count_recompute(self, blocks: int) -> None:
        """A load fell short, so the engine computes blocks that had counted as hits."""
        self.add(catalogue.FAILED_LOADS)
        self.add(catalogue.RECOMPUTED_BLOCKS, blocks)

    def count_save(self, blocks: int, size: int, seconds: float, dropped: int = 0) -> None:
        self.add(catalogue.SAVE_BLOCKS, blocks)
        self.add(catalogue.SAVE_BYTES, size)
        self.count_dropped(dropped)
        self.observe(catalogue.SAVE_MS, seconds * 1e3)

    def count_dropped(self, blocks: int) -> None:
        self.add(catalogue.DROPPED_BLOCKS, blocks)

    def merge(self, snapshot: Snapshot) -> None:
        """Add what was taken from another metrics, such as a rank's."""
        for name, amount in snapshot["counts"].items():
            self.add(name, amount)
        for name, values in snapshot["samples"].items():
            self._samples.setdefault(name, []).extend(values)
        for name, levels in snapshot["levels"].items():
            for source, value in levels.items():
                self.set(name, source, value)

    def take(self) -> Snapshot | None:
        """What has happened since the last call, if anything. If a level has moved, all come."""
        if not self:
            return None
        levels = self._levels if self._levels_moved else {}
        snapshot = Snapshot(
            counts=self._counts,
            samples=self._samples,
            levels={name: dict(by_source) for name, by_source in levels.items()},
        )
        self._counts, self._samples, self._levels_moved = {}, {}, False
        return snapshot
