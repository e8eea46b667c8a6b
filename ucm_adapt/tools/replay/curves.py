"""Runs the store's policies over a trace."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucm_adapt import tables
from ucm_adapt.store import _native
from ucm_adapt.tools.replay.reader import ID_BYTES


class Point(NamedTuple):
    policy: str
    capacity: int  # in blocks
    hit_ratio: float  # of block uses, where a block counts only if all before it hit too


def replay(
    chains: Sequence[bytes],
    policies: Sequence[str],
    capacities: Sequence[int],
    progress: Callable[[float, str], None],
) -> list[Point]:
    """Each run starts with an empty cache, and a policy that has learned nothing."""
    trace = _native.Trace()
    for chain in chains:
        trace.append(chain)
    uses = sum(map(len, chains)) // ID_BYTES
    runs = list(itertools.product(policies, capacities))

    def report(run: int, requests: int) -> None:
        progress((run + requests / len(chains)) / len(runs), "{} at {} blocks".format(*runs[run]))

    points = []
    for run, (policy, capacity) in enumerate(runs):
        hits = trace.hits(policy, min(capacity, sys.maxsize), functools.partial(report, run))
        points.append(Point(policy, capacity, hits / uses))
    return points


def by_policy(points: Sequence[Point]) -> dict[str, dict[int, float]]:
    """Each policy's hit ratios, from the smallest capacity up."""
    curves: dict[str, dict[int, float]] = {point.policy: {} for point in points}
    for policy, capacity, hit_ratio in sorted(points):
        curves[policy][capacity] = hit_ratio
    return curves


def as_table(points: Sequence[Point], block_tokens: int) -> str:
    curves = by_policy(points)
    rows = [["blocks", "tokens", *curves]]
    for capacity in sorted({point.capacity for point in points}):
        ratios = [f"{curve[capacity]:.4f}" for curve in curves.values()]
        rows.append([str(capacity), str(capacity * block_tokens), *ratios])
    return tables.plain(rows, right_aligned=range(len(rows[0])))
