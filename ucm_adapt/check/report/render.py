"""Formats the results of a check or a diff as text, Markdown or JSON.

Names and code come from sources that we do not control, so they are escaped before they reach a
terminal or a Markdown page.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Sequence

from ucm_adapt import tables
from ucm_adapt.check.findings import Change, Comparison, Finding, Report, Verdict
from ucm_adapt.check.report.summary import Section, summarize
from ucm_adapt.log import printable

_ABSENT = "-"
_DETAIL = "Each change in full"
_SETTINGS = "Each new setting and value"


def as_text(reports: Sequence[Report]) -> str:
    sections = [tables.plain(rows) for rows in _verdict_tables(reports)]
    sections += filter(None, map(findings_text, reports))
    return "\n\n".join(sections)


def findings_text(report: Report) -> str:
    """Return one release's findings, or an empty string if it has none and is supported."""
    lines = [f"{report.engine} {report.release} ({report.origin}): {_summary(report)}"]
    for finding in report.findings:
        place = f"{finding.path}:{finding.line}"
        lines.append(f"  {place}: {finding.severity.value}: {finding.kind.value}: {finding.symbol}")
        lines.append(f"      {_explanation(finding)}")
    return "\n".join(map(printable, lines)) if report.findings or report.refusal else ""


def as_markdown(reports: Sequence[Report]) -> str:
    sections = [_markdown_table(rows) for rows in _verdict_tables(reports)]
    for report in reports:
        if report.findings or report.refusal:
            sections.append(f"### {_escaped(f'{report.engine} {report.release}')}")
            sections.append(_escaped(_summary(report).capitalize()) + ".")
        if report.findings:
            rows = [
                [f.severity.value, f.kind.value, f"{f.path}:{f.line}", f.symbol, _explanation(f)]
                for f in report.findings
            ]
            sections.append(
                _markdown_table([["", "Kind", "Where", "Symbol", "What differs"], *rows])
            )
    return "\n\n".join(sections)


def as_json(reports: Sequence[Report]) -> str:
    releases = [{**dataclasses.asdict(report), "fits": report.fits} for report in reports]
    return json.dumps({"releases": releases}, indent=2)


def comparison_as_text(comparison: Comparison, *, summary_only: bool = False) -> str:
    lines = [_headline(comparison)]
    for section in summarize(comparison):
        lines += ["", _heading(section), *(f"  {entry}" for entry in _entries(section))]
    if comparison.changes and not summary_only:
        lines += ["", _DETAIL, "=" * len(_DETAIL)]
    for change in () if summary_only else comparison.changes:
        lines += ["", _title(change), *(f"  {line}" for line in change.lines)]
    if comparison.settings and not summary_only:
        lines += ["", _SETTINGS, "=" * len(_SETTINGS), "", *_settings(comparison)]
    return "\n".join(map(printable, lines))


def comparison_as_markdown(comparison: Comparison, *, summary_only: bool = False) -> str:
    sections = [f"## {_escaped(_headline(comparison))}"]
    for section in summarize(comparison):
        items = (f"- {_escaped(entry)}" for entry in _entries(section))
        sections.append("\n".join([f"**{_escaped(_heading(section))}**", *items]))
    if comparison.changes and not summary_only:
        sections.append(f"## {_DETAIL}")
    for change in () if summary_only else comparison.changes:
        sections.append(f"### {_escaped(_title(change))}")
        if code := "\n".join(map(printable, change.lines)):
            fence = max(["``", *re.findall("`+", code)], key=len) + "`"
            sections.append(f"{fence}diff\n{code}\n{fence}")
    if comparison.settings and not summary_only:
        items = (f"- {_escaped(line)}" for line in _settings(comparison))
        sections += [f"## {_SETTINGS}", "\n".join(items)]
    return "\n\n".join(sections)


def comparison_as_json(comparison: Comparison, *, summary_only: bool = False) -> str:
    fields = dataclasses.asdict(comparison)
    fields["summary"] = [dataclasses.asdict(section) for section in summarize(comparison)]
    if summary_only:
        del fields["changes"]
    if summary_only or not comparison.settings:
        del fields["settings"]
    return json.dumps(fields, indent=2)


def _escaped(text: str) -> str:
    """Escape Markdown's special characters. An underscore inside a word needs no escape."""
    return re.sub(
        r"[\\`*\[\]<>|~&!#$@]|:(?=//)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text)
    )


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a table whose cells are fully escaped, unlike those of `tables.markdown`."""
    header, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def _verdict_tables(reports: Sequence[Report]) -> list[list[list[str]]]:
    """Return each engine's table of verdicts by release and module.

    Whichever of the two is more numerous runs down the page.
    """
    by_engine = []
    for engine in dict.fromkeys(report.engine for report in reports):
        own = [report for report in reports if report.engine == engine]
        modules = list(dict.fromkeys(name for report in own for name in report.verdicts))
        rows = [[f"{engine} (static check only)" if own[0].static_only else engine, *modules]]
        rows += ([report.release, *(_cell(report, name) for name in modules)] for report in own)
        if len(modules) > len(own):
            rows = [list(column) for column in zip(*rows, strict=True)]
        by_engine.append(rows)
    return by_engine


def _cell(report: Report, module: str) -> str:
    verdict = report.verdicts.get(module)
    if report.refusal and verdict is not Verdict.BROKEN:
        return "unsupported"
    return verdict.value if verdict else _ABSENT


def _summary(report: Report) -> str:
    counts = Counter(finding.severity.value for finding in report.findings)
    parts = [
        f"{n} {name}{'s' if name == 'note' and n > 1 else ''}" for name, n in sorted(counts.items())
    ]
    return "; ".join(filter(None, [report.refusal, ", ".join(parts)]))


def _explanation(finding: Finding) -> str:
    moved = f"; probably now {' or '.join(finding.moved_to)}" if finding.moved_to else ""
    return finding.detail + moved


def _headline(comparison: Comparison) -> str:
    count = len(comparison.changes)
    changes = "1 change" if count == 1 else f"{count or 'no'} changes"
    return f"{comparison.engine} {comparison.old} to {comparison.new}: {changes} in what is used"


def _heading(section: Section) -> str:
    return f"{section.title} ({section.count})"


def _entries(section: Section) -> list[str]:
    return [*section.entries, *([f"and {section.more} more"] if section.more else [])]


def _settings(comparison: Comparison) -> list[str]:
    return [f"{s}: {s.treatment}. {s.reason}".rstrip() for s in comparison.settings]


def _title(change: Change) -> str:
    roles = ", ".join(role.value for role in change.roles)
    return f"{change.kind.value}: {change.symbol} (our code {roles})"
