"""Reads namespaces' manifests, and names the fields that keep two of them apart."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ucm_adapt.log import logger
from ucm_adapt.store import names

# Two models differ in many fields, and two launches of one model in few.
_NEAR_FIELDS = 3
_LOGGED_FIELDS = 6
_LONGEST_VALUE = 48
_LARGEST_FILE = 1 << 24
_DEEPEST_FIELD = 16


@dataclass(frozen=True)
class Manifest:
    namespace: str
    model: str | None  # the path or name by which its first server knew it
    fields: dict[str, Any]

    @classmethod
    def parse(cls, namespace: str, text: str | bytes) -> Manifest:
        """Raises ValueError if the text is no manifest."""
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict) or not isinstance(document.get("fields"), dict):
            raise ValueError("its manifest is damaged")
        model = document.get("first_written_for")
        return cls(namespace, model if isinstance(model, str) else None, document["fields"])

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        """Raises ValueError, with the reason, if the namespace has none that can be used."""
        try:
            with names.open_regular(directory / names.MANIFEST) as file:
                return cls.parse(directory.name, file.read(_LARGEST_FILE))
        except OSError as error:
            if names.is_gone(error):
                raise ValueError("it has no manifest") from None
            raise ValueError(f"its manifest cannot be read: {error.strerror}") from None


class Difference(NamedTuple):
    field: str
    ours: object
    theirs: object

    def __str__(self) -> str:
        return f"{self.field} is {_brief(self.ours)}, not {_brief(self.theirs)}"


class Match(NamedTuple):
    ours: Manifest
    theirs: Manifest
    differences: list[Difference]

    @property
    def same_model(self) -> bool:
        return self.ours.model is not None and self.ours.model == self.theirs.model

    @property
    def is_near(self) -> bool:
        return self.same_model or len(self.differences) <= _NEAR_FIELDS


def nearest(ours: Manifest, others: Iterable[Manifest]) -> Match | None:
    matches = [
        Match(ours, other, differences(ours, other))
        for other in others
        if other.namespace != ours.namespace
    ]
    return min(
        matches, key=lambda m: (not m.is_near, len(m.differences), not m.same_model), default=None
    )


def differences(ours: Manifest, theirs: Manifest) -> list[Difference]:
    """A field that differs in every rank or layer is named once, by the first."""
    first: dict[str, Difference] = {}
    for found in _compare("", ours.fields, theirs.fields, _DEEPEST_FIELD):
        first.setdefault(re.sub(r"\[\d+\]", "", found.field), found)
    return list(first.values())


def log_near_match(root: str, namespace: str, text: str) -> None:
    """Reads every manifest under `root`, so it can wait on storage."""
    try:
        ours = Manifest.parse(namespace, text)
        match = nearest(ours, _readable(names.directories(Path(root, names.TOP), names.NAMESPACE)))
    except (OSError, ValueError) as error:
        logger.warning("cannot compare the namespace with the others in %s: %s", root, error)
        return
    if match is None or not match.is_near:
        return
    named = [str(difference) for difference in match.differences[:_LOGGED_FIELDS]]
    if more := len(match.differences) - len(named):
        named.append(f"and {more} more")
    logger.warning(
        "namespace %s is new, and shares no blocks with %s, because %s. See: "
        "ucm-adapt store explain %s",
        *(namespace, match.theirs.namespace, "; ".join(named) or "its keys differ", root),
    )


def _readable(directories: Iterable[Path]) -> Iterator[Manifest]:
    for directory in directories:
        try:
            yield Manifest.read(directory)
        except ValueError as error:
            logger.debug("cannot compare with %s: %s", directory, error)


def _compare(field: str, ours: object, theirs: object, depth: int) -> Iterator[Difference]:
    if depth and isinstance(ours, dict) and isinstance(theirs, dict):
        for key in sorted(ours | theirs):
            inner = f"{field}.{key}" if field else key
            if key in ours and key in theirs:
                yield from _compare(inner, ours[key], theirs[key], depth - 1)
            else:
                yield Difference(inner, ours.get(key, "(absent)"), theirs.get(key, "(absent)"))
    elif depth and isinstance(ours, list) and isinstance(theirs, list):
        if len(ours) != len(theirs):
            yield Difference(f"len({field})", len(ours), len(theirs))
        else:
            for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
                yield from _compare(f"{field}[{index}]", one, other, depth - 1)
    # As the namespace's hash sees them, 1, 1.0 and true all differ.
    elif json.dumps(ours, sort_keys=True) != json.dumps(theirs, sort_keys=True):
        yield Difference(field, ours, theirs)


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
