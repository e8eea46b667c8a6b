"""A benchmark's rows, their targets, and the table that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ucm_adapt import tables


class Target(NamedTuple):
    bound: float
    is_floor: bool

    def __str__(self) -> str:
        return f"{'≥' if self.is_floor else '≤'} {self.bound:g}"


def at_least(bound: float) -> Target:
    return Target(bound, is_floor=True)


def at_most(bound: float) -> Target:
    return Target(bound, is_floor=False)


@dataclass(frozen=True)
class Row:
    """The target bounds `measured / reference`. A row without one is for information."""

    work: str
    unit: str
    measured: float
    beside: str
    reference: float
    target: Target | None

    @property
    def ratio(self) -> float:
        return self.measured / self.reference

    @property
    def margin(self) -> float | None:
        """At least 1 if the target is met, whichever way it points."""
        if self.target is None:
            return None
        share = self.ratio / self.target.bound
        return share if self.target.is_floor else 1 / max(share, 1e-3)

    def cells(self) -> list[str]:
        verdict = "" if self.margin is None else "yes" if self.margin >= 1 else "**no**"
        return [
            self.work,
            f"{_number(self.measured)} {self.unit}",
            f"{self.beside}: {_number(self.reference)} {self.unit}",
            f"{self.ratio:.3f}",
            str(self.target or ""),
            verdict,
        ]


def table(rows: Sequence[Row]) -> str:
    """Returns the rows as a Markdown table."""
    heading = ["Work", "Measured", "Beside", "Ratio", "Target", "Met"]
    return tables.markdown([heading, *(row.cells() for row in rows)])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
