"""Presents the doctor's findings as text or JSON."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from ucm_adapt.log import printable
from ucm_adapt.tools.doctor.findings import Finding, Level, would_work
from ucm_adapt.tools.output.units import counted

_MARKS = {Level.OK: "ok", Level.WARNING: "warn", Level.PROBLEM: "FAIL"}
_INDENT = " " * 17


def finding_text(finding: Finding) -> str:
    """Returns a finding's level, topic and text, with any further lines and its fix indented.

    Findings are printed one at a time as they come, so the columns have fixed widths.
    """
    subject = f"{finding.subject}: " if finding.subject else ""
    first, *more = finding.text.split("\n")
    if finding.fix:
        more.append(f"Fix: {finding.fix}")
    lines = [f"{_MARKS[finding.level]:4}  {finding.topic:9}  {subject}{first}"]
    return "\n".join(map(printable, lines + [_INDENT + line for line in more]))


def verdict_text(findings: Sequence[Finding]) -> str:
    """Returns the closing line, which counts the problems and warnings."""
    levels = [finding.level for finding in findings]
    counts = [
        counted(levels.count(level), level.value)
        for level in (Level.PROBLEM, Level.WARNING)
        if level in levels
    ]
    verdict = "A server would work here" if would_work(findings) else "A server would not work here"
    return f"{verdict} ({', '.join(counts)})." if counts else f"{verdict}."


def as_json(findings: Sequence[Finding]) -> str:
    listed = [dataclasses.asdict(finding) for finding in findings]
    return json.dumps({"would_work": would_work(findings), "findings": listed}, indent=2)
