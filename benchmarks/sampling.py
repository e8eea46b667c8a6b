"""Interleaves contenders, since a machine's speed drifts by more than they differ."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Mapping


class Turns:
    """The samples of one kind of work, by contender."""

    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = collections.defaultdict(list)
        self._rounds = 0

    def play(self, contenders: Mapping[str, Callable[[], float]], rounds: int = 1) -> Turns:
        """Sample each contender once a round. Another goes first each time."""
        for _ in range(rounds):
            order = collections.deque(contenders)
            order.rotate(self._rounds)
            for name in order:
                self._samples[name].append(contenders[name]())
            self._rounds += 1
        return self

    def median(self, name: str) -> float:
        return statistics.median(self._samples[name])
