"""A benchmark's results, their targets, and the table that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ucm_adapt import tables


class Target(NamedTuple):
    """A bound on a ratio: a minimum if `is_floor` is set, and otherwise a maximum."""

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
    """One result: our `measured` value, and the `reference` value of what `baseline` names.

    The target bounds `measured / reference`. A row without a target is only for information.
    """

    work: str
    unit: str
    measured: float
    baseline: str
    reference: float
    target: Target | None

    @property
    def ratio(self) -> float:
        return self.measured / self.reference

    @property
    def margin(self) -> float | None:
        """The factor by which the target is beaten: 1 or more meets a minimum or a maximum."""
        if self.target is None:
            return None
        relative = self.ratio / self.target.bound
        return relative if self.target.is_floor else 1 / max(relative, 1e-3)

    def cells(self) -> list[str]:
        verdict = "" if self.margin is None else "yes" if self.margin >= 1 else "**no**"
        return [
            self.work,
            f"{_number(self.measured)} {self.unit}",
            f"{self.baseline}: {_number(self.reference)} {self.unit}",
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
