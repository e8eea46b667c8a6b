"""Reads namespaces' manifests, and names the fields that keep two of them apart."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ucm_adapt.inputs import is_deeper
from ucm_adapt.log import logger
from ucm_adapt.store import field_labels, names

# Two models differ in many fields, and two launches of one model in few.
_NEAR_FIELDS = 3
_LOGGED_FIELDS = 6
_LONGEST_VALUE = 48
_LARGEST_FILE = 1 << 24
_MOST_VALUES = 500_000
_MOST_LEVELS = 32
_LONGEST_KEY = 100
_MOST_DIFFERENCES = 10_000  # between two manifests; the rest are not looked for
_PARALLEL_SIZES = (field_labels.TENSOR_PARALLEL, field_labels.PIPELINE_PARALLEL)


@dataclass(frozen=True)
class Manifest:
    namespace: str
    model: str | None  # the path or name by which its first server knew it
    fields: dict[str, Any]
    # The fields have only the product of these. Older manifests, and SGLang's, lack them.
    parallel_sizes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, namespace: str, text: str | bytes) -> Manifest:
        """Raises ValueError if the text is no manifest."""
        data = text.encode() if isinstance(text, str) else text
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"its manifest is larger than the limit of {_LARGEST_FILE >> 20} MiB")
        # Before parsing, since small values take many times their size in memory.
        if sum(map(data.count, b",[{")) > _MOST_VALUES:
            raise ValueError(f"its manifest has more values than the limit of {_MOST_VALUES:,}")
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict) or not isinstance(document.get("fields"), dict):
            raise ValueError("its manifest is damaged")
        if is_deeper(document, _MOST_LEVELS):
            raise ValueError(f"its manifest is nested beyond the limit of {_MOST_LEVELS} levels")
        model, fields = document.get("first_written_for"), document["fields"]
        sizes = {name: document[name] for name in _PARALLEL_SIZES if name in document}
        if isinstance(fields.get("ranks"), list) and len(fields["ranks"]) == 1:
            sizes = dict.fromkeys(_PARALLEL_SIZES, 1)
        return cls(namespace, model if isinstance(model, str) else None, fields, sizes)

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        """Raises ValueError, with the reason, if the namespace has none that can be used."""
        try:
            with names.open_regular(directory / names.MANIFEST) as file:
                return cls.parse(directory.name, file.read(_LARGEST_FILE + 1))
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

    def describe(self, most: int) -> list[str]:
        """The first differences, each by the name of the flag or setting behind it."""
        engine = self.ours.fields.get("engine")
        lines = [
            str(each._replace(field=field_labels.name_of(each.field, engine)))
            for each in self.differences[:most]
        ]
        if more := len(self.differences) - len(lines):
            lines.append(f"and {more} more")
        return lines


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
    """The most telling come first. One that is in every rank or layer is named by the first."""
    first: dict[str, Difference] = {}
    for found in itertools.islice(_compare("", ours.fields, theirs.fields), _MOST_DIFFERENCES):
        first.setdefault(re.sub(r"\[\d+\]", "", found.field), found)
    if (ranks := first.get("len(ranks)")) and first.get("attention_ranks", ranks)[1:] == ranks[1:]:
        first.pop("attention_ranks", None)  # it would only say the same again
    if ours.parallel_sizes and theirs.parallel_sizes:
        for found in _compare("", ours.parallel_sizes, theirs.parallel_sizes):
            first.pop("len(ranks)", None)
            first[found.field] = found
    return sorted(first.values(), key=lambda found: field_labels.importance(found.field))


def read_all(root: str) -> list[Manifest]:
    """Those that can be used. It can wait on storage."""
    return list(_readable(names.directories(Path(root, names.TOP), names.NAMESPACE)))


def log_near_match(root: str, namespace: str, text: str) -> None:
    """Reads every manifest under `root`, so it can wait on storage."""
    try:
        ours = Manifest.parse(namespace, text)
        match = nearest(ours, read_all(root))
    except (OSError, ValueError) as error:
        logger.warning("cannot compare the namespace with the others in %s: %s", root, error)
        return
    if match is None or not match.is_near:
        return
    named = match.describe(_LOGGED_FIELDS)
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


def _compare(path: str, ours: object, theirs: object) -> Iterator[Difference]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in sorted(ours | theirs):
            inner = f"{path}.{key[:_LONGEST_KEY]}" if path else key[:_LONGEST_KEY]
            if (key in ours and key in theirs) or key in field_labels.LEFT_OUT_IF_EMPTY:
                yield from _compare(inner, ours.get(key, {}), theirs.get(key, {}))
            else:
                yield Difference(inner, ours.get(key, "(absent)"), theirs.get(key, "(absent)"))
    elif isinstance(ours, list) and isinstance(theirs, list):
        if len(ours) != len(theirs):
            yield Difference(f"len({path})", len(ours), len(theirs))
        else:
            for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
                yield from _compare(f"{path}[{index}]", one, other)
    # As the namespace's hash sees them, 1, 1.0 and true all differ.
    elif repr(ours) != repr(theirs):
        yield Difference(path, ours, theirs)


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
