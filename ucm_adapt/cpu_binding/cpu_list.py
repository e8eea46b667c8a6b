"""Parses and formats the kernel's notation for a set of CPUs, such as `0-3,8`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

Cpus = frozenset[int]


def parse(text: str) -> Cpus:
    cpus: set[int] = set()
    for span in text.split(","):
        if span.strip():
            ends = span.split("-")
            cpus.update(range(int(ends[0]), int(ends[-1]) + 1))
    return frozenset(cpus)


def show(cpus: Iterable[int]) -> str:
    spans = []
    # Consecutive CPUs have the same difference between their number and their index in the list.
    for _, run in itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0]):
        first, *rest = (cpu for _, cpu in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)
