"""The kernel's notation for a set of CPUs, as in `0-3,8`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

Cpus = frozenset[int]


def parse(text: str) -> Cpus:
    spans = (span.split("-") for span in text.split(",") if span.strip())
    return frozenset(cpu for ends in spans for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def show(cpus: Iterable[int]) -> str:
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0]):
        first, *rest = (cpu for _, cpu in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)
