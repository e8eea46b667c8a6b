"""Runs the store's eviction policies over a trace, and tabulates their hit ratios."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ucm_adapt import tables
from ucm_adapt.store import _native
from ucm_adapt.tools.output.progress import Progress
from ucm_adapt.tools.replay.reader import ID_BYTES


class Point(NamedTuple):
    """The hit ratio of one policy at one capacity, which is in blocks.

    The ratio is the share of the trace's block uses that hit. A block hits only if all the blocks
    before it in its prompt hit too.
    """

    policy: str
    capacity: int
    hit_ratio: float


def replay(
    chains: Sequence[bytes],
    policies: Sequence[str],
    capacities: Sequence[int],
    progress: Progress,
    chunk_blocks: int = 1,
) -> list[Point]:
    """Runs each policy at each capacity, starting with an empty cache and no policy state."""
    trace = _native.Trace()
    for chain in chains:
        trace.append(chain)
    uses = sum(map(len, chains)) // ID_BYTES
    runs = list(itertools.product(policies, capacities))

    def report(run: int, requests: int) -> None:
        policy, capacity = runs[run]
        progress((run + requests / len(chains)) / len(runs), f"{policy} at {capacity} blocks")

    points = []
    for run, (policy, capacity) in enumerate(runs):
        sizes = min(capacity, sys.maxsize), min(chunk_blocks, sys.maxsize)
        hits = trace.hits(policy, *sizes, functools.partial(report, run))
        points.append(Point(policy, capacity, hits / uses))
    return points


def by_policy(points: Sequence[Point]) -> dict[str, dict[int, float]]:
    """Returns each policy's hit ratio by capacity, in order of rising capacity."""
    curves: dict[str, dict[int, float]] = {point.policy: {} for point in points}
    for policy, capacity, hit_ratio in sorted(points):
        curves[policy][capacity] = hit_ratio
    return curves


def as_table(points: Sequence[Point], block_tokens: int) -> str:
    """Returns a table with a row for each capacity and a column for each policy."""
    curves = by_policy(points)
    rows = [["blocks", "tokens", *curves]]
    for capacity in sorted({point.capacity for point in points}):
        ratios = [f"{curve[capacity]:.4f}" for curve in curves.values()]
        rows.append([str(capacity), str(capacity * block_tokens), *ratios])
    return tables.plain(rows, right_aligned=range(len(rows[0])))
