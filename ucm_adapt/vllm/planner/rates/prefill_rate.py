"""Measures how long the engine takes to prefill, at each depth of a prompt.

Every figure here is an upper bound, so that an error makes loading look better than it is.
"""

from __future__ import annotations

import bisect
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

# A step with fewer tokens to prefill mostly shows the fixed cost of a step.
MIN_STEP_TOKENS = 256
_SAMPLES_PER_DEPTH = 8
# A token's cost is taken to double at this depth, wherever it has not been measured. By their
# arithmetic, it doubles at about 8k tokens for a 0.5B model, and at 27k for Llama-3-8B.
_DOUBLING_DEPTH = 8192
# `seconds` adds up this many equal parts of a range.
_PARTS = 4


class _Sample(NamedTuple):
    token_s: float
    tokens: int
    depth: float  # the mean position of the tokens in their prompts


class PrefillRate:
    """The cost of a token as a function of its depth, from the latest steps near each depth."""

    def __init__(self) -> None:
        # By the depth's power of two.
        self._samples: dict[int, deque[_Sample]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES_PER_DEPTH)
        )
        self._curve: list[tuple[float, float]] = []  # depths and costs; empty if out of date

    @property
    def is_known(self) -> bool:
        return bool(self._samples)

    def add(self, pieces: Sequence[range], seconds: float) -> None:
        """The engine took `seconds` to compute these positions of some prompts."""
        tokens = sum(map(len, pieces))
        depth = sum(len(piece) * (piece.start + piece.stop) / 2 for piece in pieces) / tokens
        self._samples[int(depth).bit_length()].append(_Sample(seconds / tokens, tokens, depth))
        self._curve = []

    def has_measured(self, depth: int) -> bool:
        """Whether steps have come near this depth. One is too few, since it may have compiled."""
        samples = (sample for near in self._samples.values() for sample in near)
        return sum(2 * sample.depth >= depth for sample in samples) >= 2

    def seconds(self, start: int, end: int) -> float:
        """The time to compute a prompt's tokens from `start` to `end`. It needs `is_known`."""
        part = max(end - start, 0) / _PARTS
        return part * sum(self._token_s(start + (index + 0.5) * part) for index in range(_PARTS))

    def _token_s(self, depth: float) -> float:
        curve = self._curve = self._curve or self._fit()
        index = bisect.bisect(curve, (depth,))
        if index == 0:
            return curve[0][1]
        left, left_s = curve[index - 1]
        if index == len(curve):
            return left_s * _growth(left, depth)
        right, right_s = curve[index]
        return left_s + (right_s - left_s) * (depth - left) / (right - left)

    def _fit(self) -> list[tuple[float, float]]:
        """Each depth's median bounds the others, which undoes a step that warmed up or compiled."""
        medians = [_median(samples) for samples in self._samples.values()]
        return sorted(
            (at.depth, min(other.token_s * _growth(other.depth, at.depth) for other in medians))
            for at in medians
        )


def _growth(measured_depth: float, depth: float) -> float:
    """The most by which a token at `depth` can cost more than one at `measured_depth`."""
    return max((_DOUBLING_DEPTH + depth) / (_DOUBLING_DEPTH + measured_depth), 1)


def _median(samples: Sequence[_Sample]) -> _Sample:
    """The sample of the median token. Between two, it is the slower."""
    tokens_left = sum(sample.tokens for sample in samples) / 2
    for sample in sorted(samples):
        if (tokens_left := tokens_left - sample.tokens) < 0:
            break
    return sample


class _Step(NamedTuple):
    pieces: Sequence[range]
    scheduled_at: float
    has_ended: Callable[[], bool | None]


class StepTimer:
    """Times the steps that prefill, of which several can be in flight. Idle time is in none."""

    def __init__(self, rate: PrefillRate, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate = rate
        self._clock = clock
        self._steps: deque[_Step] = deque()
        self._last_end = self._last_seconds = 0.0

    def on_scheduled(self, pieces: Sequence[range], has_ended: Callable[[], bool | None]) -> None:
        """A step computes these positions. `has_ended` gives None if it can no longer tell."""
        self._steps.append(_Step(pieces, self._clock(), has_ended))

    def poll(self) -> None:
        """Times the steps that have ended since the last call, as one."""
        ended: list[_Step] = []
        while self._steps and (has_ended := self._steps[0].has_ended()) is not False:
            step = self._steps.popleft()
            if has_ended:
                ended.append(step)
        if not ended:
            return
        now, scheduled_at = self._clock(), ended[0].scheduled_at
        seconds = now - max(scheduled_at, self._last_end)
        # An executor that blocks runs a step before the scheduler takes the output of the one
        # before. A step that overlapped another may thus have run in either's time.
        upper_bound = max(seconds, self._last_seconds) if scheduled_at < self._last_end else seconds
        self._last_end, self._last_seconds = now, seconds
        if upper_bound > 0:
            self._rate.add([piece for step in ended for piece in step.pieces], upper_bound)
