"""The result of a verification, as text or JSON."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm_adapt.log import printable


class Check(NamedTuple):
    """One check, which is named `saves`, `hits`, `loads` or `answers`, and what it found."""

    name: str
    passed: bool
    found: str
    # What a user of `verify` should do, starting with the punctuation that joins it to `found`. It
    # is separate because the doctor's trial gives advice of its own.
    advice: str = ""

    @property
    def detail(self) -> str:
        return self.found + self.advice


@dataclass
class Report:
    """The checks and measurements of one run. The field names are the keys of the JSON output."""

    url: str
    model: str
    seed: int
    replay: bool
    checks: list[Check] = field(default_factory=list)
    # For each tier, the blocks that it served in a replay, or that it stored in the first run.
    tiers: dict[str, int] = field(default_factory=dict)
    figures: dict[str, float | None] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def as_json(self) -> str:
        checks = [{"name": c.name, "passed": c.passed, "detail": c.detail} for c in self.checks]
        fields = {"passed": self.passed, **dataclasses.asdict(self), "checks": checks}
        return json.dumps(fields, indent=2)

    def as_text(self) -> str:
        lines = [f"{self.model} at {self.url}, seed {self.seed}"]
        lines += [f"{'ok' if c.passed else 'FAIL':4}  {c.name:7}  {c.detail}" for c in self.checks]
        tiers = ", ".join(f"{tier} {blocks}" for tier, blocks in self.tiers.items()) or "none"
        lines.append(f"Blocks {'served by' if self.replay else 'written to'} each tier: {tiers}")
        if self.passed and self.replay:
            lines.append("Reuse is verified.")
        elif self.passed:
            lines.append("Now add --replay, against another host or after a restart.")
        return "\n".join(map(printable, lines))
