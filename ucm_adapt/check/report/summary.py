"""Cuts a comparison down to one screen, with what is most likely to need work at the top."""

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

MAX_LINES = 40  # of the text view, with its headline and a blank line before each section
MAX_COLUMNS = 120

_LONG_DEFAULT = 50  # characters, beyond which the docstring says more

# The closest use first: our code runs in the place of the first two, or around them.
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
    title: str
    count: int  # of the comparison's changes or settings that it stands for
    entries: tuple[str, ...] = ()  # each is printable, and fits a line after two spaces
    more: int = 0  # entries that were left out


def summarize(comparison: Comparison) -> list[Section]:
    """Each change, and each new setting, counts in exactly one section."""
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
    return _fitted([section for section in sections if section.count])


def _classed(settings: list[NewSetting]) -> Section:
    entries = (
        f"{name}: {treatment.value}"
        for treatment in Treatment
        for name in _named([s for s in settings if s.treatment == treatment.value])
    )
    return Section("New settings and values, as we class them", len(settings), tuple(entries))


def _named(settings: list[NewSetting]) -> tuple[str, ...]:
    """A setting's values share a line."""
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
        said = ". ".join(filter(None, [default, change.doc]))
        entries.append(f"{name}: {said}" if said else name)
    title = f"New in {base or 'our base classes'} and not overridden, so the default applies"
    return Section(title, len(changes), tuple(entries))


def _signatures(changes: list[Change], names: dict[str, str]) -> Section:
    def rank(change: Change) -> tuple[bool, int]:
        return not (change.parameters_added or change.parameters_removed), _distance(change)

    entries = []
    for change in sorted(changes, key=rank):
        parameters = {"drops": change.parameters_removed, "adds": change.parameters_added}
        parts = [f"{verb} {', '.join(which)}" for verb, which in parameters.items() if which]
        said = "; ".join(filter(None, [*parts, change.detail])) or "declared differently"
        entries.append(f"{names[change.symbol]} ({_use(change)}): {said}")
    return Section("Changed signatures", len(changes), tuple(entries))


def _bodies(changes: list[Change], names: dict[str, str]) -> Section:
    entries = (
        "{} ({}): +{} -{} lines".format(names[change.symbol], _use(change), *_size(change))
        for change in sorted(changes, key=lambda c: (_distance(c), -sum(_size(c))))
    )
    return Section("Changed bodies", len(changes), tuple(entries))


def _outermost(changes: list[Change]) -> list[tuple[Change, str]]:
    """A module or a class stands for its members, and takes on their roles."""
    groups: dict[str, list[Change]] = {}
    for change in sorted(changes, key=lambda c: c.symbol):
        owners = (change.symbol[: dot.start()] for dot in re.finditer("[.:]", change.symbol))
        groups.setdefault(next(filter(groups.get, owners), change.symbol), []).append(change)
    found = []
    for owner, *members in groups.values():
        roles = {role for change in (owner, *members) for role in change.roles}
        note = f", with {len(members)} member{'s' * (len(members) > 1)}" if members else ""
        found.append((replace(owner, roles=tuple(sorted(roles))), note))
    return sorted(found, key=lambda pair: _distance(pair[0]))


def _short_names(comparison: Comparison) -> dict[str, str]:
    """Each symbol without its module, unless that makes two of them the same."""
    short = {change.symbol: change.symbol.rpartition(":")[2] for change in comparison.changes}
    counts = Counter(short.values())
    return {symbol: name if counts[name] == 1 else symbol for symbol, name in short.items()}


def _use(change: Change) -> str:
    return next((f"we {verb}" for role, verb in _VERBS.items() if role in change.roles), "we use")


def _distance(change: Change) -> int:
    if {Role.WRAPS, Role.OVERRIDES}.intersection(change.roles):
        return 0
    return 1 if {Role.SUBCLASSES, Role.CALLS}.intersection(change.roles) else 2


def _size(change: Change) -> tuple[int, int]:
    marks = Counter(line[:1] for line in change.lines)
    return marks["+"], marks["-"]


def _member_rank(change: Change) -> tuple[bool, bool, bool]:
    """Abstract methods come first, then public members, and hooks before attributes."""
    is_private = change.symbol.rpartition(".")[2].startswith("_")
    is_method = any(line.startswith(("+def ", "+async def ")) for line in change.lines)
    return change.detail != ABSTRACT, is_private, not is_method


def _fitted(sections: list[Section]) -> list[Section]:
    """The sections share the screen evenly, and a short one leaves its rest to the others."""
    # Rows are dealt in turns: each section's first, then each one's second, and so on.
    turns = sorted((row, i) for i, s in enumerate(sections) for row in range(len(s.entries)))
    rows = Counter(i for _, i in turns[: MAX_LINES - 1 - 2 * len(sections)])
    return [_cut(section, rows[i]) for i, section in enumerate(sections)]


def _cut(section: Section, rows: int) -> Section:
    """The count of what is left out takes the last row."""
    shown = section.entries if len(section.entries) <= rows else section.entries[: rows - 1]
    return Section(
        _clipped(section.title, MAX_COLUMNS - len(f" ({section.count})")),
        section.count,
        tuple(_clipped(entry, MAX_COLUMNS - 2) for entry in shown),
        more=len(section.entries) - len(shown),
    )


def _clipped(text: str, columns: int) -> str:
    """It is cut between two words, unless that loses much more."""
    text = printable(text)
    if len(text) <= columns:
        return text
    words = text[: columns - 3].rpartition(" ")[0]
    return f"{words} ..." if len(words) > columns * 3 // 4 else f"{text[: columns - 3]}..."
