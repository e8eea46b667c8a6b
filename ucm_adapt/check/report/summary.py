"""Shortens a diff to one screen, with the changes that most likely need work at the top."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace

from ucm_adapt.check.findings import (
    ABSTRACT,
    UNCLASSED,
    Change,
    ChangeKind,
    Comparison,
    NewSetting,
    Role,
)
from ucm_adapt.compat.settings.table import Treatment
from ucm_adapt.log import printable

MAX_LINES = 40  # This includes the headline, and a blank line before each section.
MAX_COLUMNS = 120

_LONG_DEFAULT = 50  # A default of more characters than this is left out in favour of the docstring.

# The closest use comes first. Our code runs around what it wraps, and in place of what it
# overrides.
_VERBS = {
    Role.WRAPS: "wrap",
    Role.OVERRIDES: "override",
    Role.SUBCLASSES: "subclass",
    Role.CALLS: "call",
    Role.WRITES: "write",
    Role.READS: "read",
    Role.NAMES: "name",
}


@dataclass(frozen=True)
class Section:
    """One heading of the summary, with its entries."""

    title: str
    count: int  # The section stands for this many changes or settings.
    entries: tuple[str, ...] = ()  # Each entry is printable, and fits a line after two spaces.
    more: int = 0  # This many entries were left out.


def summarize(comparison: Comparison) -> list[Section]:
    """Return the sections. Each change and each new setting counts in exactly one of them."""
    of_kind = {kind: [c for c in comparison.changes if c.kind is kind] for kind in ChangeKind}
    names = _short_names(comparison)
    inherited = [change for change in of_kind[ChangeKind.ADDED] if change.inherited]
    others = len(of_kind[ChangeKind.ADDED]) - len(inherited)
    unclassed = [setting for setting in comparison.settings if setting.treatment == UNCLASSED]
    sections = [
        Section("Settings and values that we have not classed", len(unclassed), _named(unclassed)),
        _removed(of_kind[ChangeKind.REMOVED], names),
        _moved(of_kind[ChangeKind.MOVED]),
        _inherited(inherited, names),
        _signatures(of_kind[ChangeKind.SIGNATURE], names),
        _bodies(of_kind[ChangeKind.BODY], names),
        Section("Other additions, such as what we already use or override", others),
        _classed([setting for setting in comparison.settings if setting.treatment != UNCLASSED]),
    ]
    return _fit_to_screen([section for section in sections if section.count])


def _classed(settings: list[NewSetting]) -> Section:
    entries = (
        f"{name}: {treatment.value}"
        for treatment in Treatment
        for name in _named([s for s in settings if s.treatment == treatment.value])
    )
    return Section("New settings and values, as we class them", len(settings), tuple(entries))


def _named(settings: list[NewSetting]) -> tuple[str, ...]:
    """Return one line for each setting, which lists its values."""
    values: dict[str, list[str]] = {}
    for setting in settings:
        values.setdefault(setting.name, []).extend(filter(None, [setting.value]))
    return tuple(f"{name} ({', '.join(own)})" if own else name for name, own in values.items())


def _removed(changes: list[Change], names: dict[str, str]) -> Section:
    entries = (
        f"{names[change.symbol]} ({_use(change)}){members}"
        for change, members in _outermost(changes)
    )
    return Section("Removed", len(changes), tuple(entries))


def _moved(changes: list[Change]) -> Section:
    entries = []
    for change, members in _outermost(changes):
        old_name = (change.moved_from or "").rpartition(":")[2]
        module, _, name = change.symbol.rpartition(":")
        place = f"in {module}" if module and name == old_name else name
        entries.append(f"{old_name} ({_use(change)}): now {place}{members}")
    return Section("Moved", len(changes), tuple(entries))


def _inherited(changes: list[Change], names: dict[str, str]) -> Section:
    bases = {names[change.symbol].rpartition(".")[0] for change in changes}
    base = bases.pop() if len(bases) == 1 else None
    entries = []
    for change in sorted(changes, key=_member_rank):
        name = names[change.symbol].removeprefix(f"{base}.") if base else names[change.symbol]
        default = "" if change.doc and len(change.detail) > _LONG_DEFAULT else change.detail
        description = ". ".join(filter(None, [default, change.doc]))
        entries.append(f"{name}: {description}" if description else name)
    title = f"New in {base or 'our base classes'} and not overridden, so the default applies"
    return Section(title, len(changes), tuple(entries))


def _signatures(changes: list[Change], names: dict[str, str]) -> Section:
    def rank(change: Change) -> tuple[bool, int]:
        return not (change.parameters_added or change.parameters_removed), _coupling_rank(change)

    entries = []
    for change in sorted(changes, key=rank):
        parameters = {"drops": change.parameters_removed, "adds": change.parameters_added}
        parts = [f"{verb} {', '.join(which)}" for verb, which in parameters.items() if which]
        description = "; ".join(filter(None, [*parts, change.detail])) or "declared differently"
        entries.append(f"{names[change.symbol]} ({_use(change)}): {description}")
    return Section("Changed signatures", len(changes), tuple(entries))


def _bodies(changes: list[Change], names: dict[str, str]) -> Section:
    entries = (
        "{} ({}): +{} -{} lines".format(names[change.symbol], _use(change), *_size(change))
        for change in sorted(changes, key=lambda c: (_coupling_rank(c), -sum(_size(c))))
    )
    return Section("Changed bodies", len(changes), tuple(entries))


def _outermost(changes: list[Change]) -> list[tuple[Change, str]]:
    """Fold the changes of a module's or a class's members into its own, with their roles.

    Each result comes with a remark such as ", with 2 members".
    """
    groups: dict[str, list[Change]] = {}
    for change in sorted(changes, key=lambda c: c.symbol):
        owners = (change.symbol[: dot.start()] for dot in re.finditer("[.:]", change.symbol))
        groups.setdefault(next(filter(groups.get, owners), change.symbol), []).append(change)
    found = []
    for owner, *members in groups.values():
        roles = {role for change in (owner, *members) for role in change.roles}
        note = f", with {len(members)} member{'s' * (len(members) > 1)}" if members else ""
        found.append((replace(owner, roles=tuple(sorted(roles))), note))
    return sorted(found, key=lambda pair: _coupling_rank(pair[0]))


def _short_names(comparison: Comparison) -> dict[str, str]:
    """Return each symbol without its module, unless that would make two of them the same."""
    short = {change.symbol: change.symbol.rpartition(":")[2] for change in comparison.changes}
    counts = Counter(short.values())
    return {symbol: name if counts[name] == 1 else symbol for symbol, name in short.items()}


def _use(change: Change) -> str:
    return next((f"we {verb}" for role, verb in _VERBS.items() if role in change.roles), "we use")


def _coupling_rank(change: Change) -> int:
    """Rank a change by how closely our code depends on the symbol. The closest is 0."""
    if {Role.WRAPS, Role.OVERRIDES}.intersection(change.roles):
        return 0
    return 1 if {Role.SUBCLASSES, Role.CALLS}.intersection(change.roles) else 2


def _size(change: Change) -> tuple[int, int]:
    marks = Counter(line[:1] for line in change.lines)
    return marks["+"], marks["-"]


def _member_rank(change: Change) -> tuple[bool, bool, bool]:
    """Sort abstract methods first, then public members, with methods before attributes."""
    is_private = change.symbol.rpartition(".")[2].startswith("_")
    is_method = any(line.startswith(("+def ", "+async def ")) for line in change.lines)
    return change.detail != ABSTRACT, is_private, not is_method


def _fit_to_screen(sections: list[Section]) -> list[Section]:
    """Share the lines evenly among the sections. A short one leaves its spare lines to others."""
    # Lines are given out round-robin: each section's first, then each section's second, and so on.
    slots = sorted((row, i) for i, s in enumerate(sections) for row in range(len(s.entries)))
    rows = Counter(i for _, i in slots[: MAX_LINES - 1 - 2 * len(sections)])
    return [_cut(section, rows[i]) for i, section in enumerate(sections)]


def _cut(section: Section, rows: int) -> Section:
    """Cut a section to `rows` lines, of which the last says how many entries are left out."""
    shown = section.entries if len(section.entries) <= rows else section.entries[: rows - 1]
    return Section(
        _clipped(section.title, MAX_COLUMNS - len(f" ({section.count})")),
        section.count,
        tuple(_clipped(entry, MAX_COLUMNS - 2) for entry in shown),
        more=len(section.entries) - len(shown),
    )


def _clipped(text: str, columns: int) -> str:
    """Cut a line to `columns`, between two words unless that would waste a quarter of it."""
    text = printable(text)
    if len(text) <= columns:
        return text
    words = text[: columns - 3].rpartition(" ")[0]
    return f"{words} ..." if len(words) > columns * 3 // 4 else f"{text[: columns - 3]}..."
