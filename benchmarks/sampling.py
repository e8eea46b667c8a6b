"""Interleaves the measurements that are compared.

A machine's speed drifts by more than the implementations differ. Measuring one after the other
would report the drift, so each round measures all of them once.
"""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Mapping


class Samples:
    """The samples of one operation, for each implementation that is measured."""

    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = collections.defaultdict(list)
        self._rounds = 0

    def collect(self, measurements: Mapping[str, Callable[[], float]], rounds: int = 1) -> Samples:
        """Calls every measurement once in each round. The order rotates from round to round."""
        for _ in range(rounds):
            order = collections.deque(measurements)
            order.rotate(self._rounds)
            for name in order:
                self._samples[name].append(measurements[name]())
            self._rounds += 1
        return self

    def median(self, name: str) -> float:
        return statistics.median(self._samples[name])
