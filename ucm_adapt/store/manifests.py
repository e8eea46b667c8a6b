"""Reads the manifests of namespaces, and finds the fields in which two namespaces differ.

This explains why two servers share no blocks, in a start-up warning and in `ucm-adapt store
explain`.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ucm_adapt.inputs import is_deeper
from ucm_adapt.log import logger
from ucm_adapt.store import field_labels, names

# Two models differ in many fields, but two launches of one model in few. Namespaces that differ in
# no more fields than this were probably meant to share.
_NEAR_FIELDS = 3
# How much the start-up warning shows: the number of differences, and the characters of each value.
_LOGGED_FIELDS = 6
_MAX_VALUE_LENGTH = 48

# Anyone who can write to the store can put any file there, so reading a manifest has limits.
_MAX_FILE_BYTES = 1 << 24
_MAX_VALUES = 500_000
_MAX_DEPTH = 32
_MAX_KEY_LENGTH = 100
_MAX_DIFFERENCES = 10_000  # A comparison of two manifests stops after this many.

_PARALLEL_SIZES = (field_labels.TENSOR_PARALLEL, field_labels.PIPELINE_PARALLEL)


@dataclass(frozen=True)
class Manifest:
    """The content of a namespace's manifest.json."""

    namespace: str  # The id, in hex.
    model: str | None  # The model's path or name on the server that created the namespace.
    fields: dict[str, Any]
    # The tensor- and pipeline-parallel sizes. `fields` has only their product, the number of ranks.
    # SGLang's manifests and older ones do not record them.
    parallel_sizes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, namespace: str, text: str | bytes) -> Manifest:
        """Raises `ValueError` if the text is not a manifest, or is beyond a limit."""
        data = text.encode() if isinstance(text, str) else text
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(
                f"its manifest is larger than the limit of {_MAX_FILE_BYTES >> 20} MiB"
            )
        # The values are counted before parsing, by their punctuation, because a small value takes
        # many times its size in memory once it is a Python object.
        if sum(map(data.count, b",[{")) > _MAX_VALUES:
            raise ValueError(f"its manifest has more values than the limit of {_MAX_VALUES:,}")
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict) or not isinstance(document.get("fields"), dict):
            raise ValueError("its manifest is damaged")
        if is_deeper(document, _MAX_DEPTH):
            raise ValueError(f"its manifest is nested beyond the limit of {_MAX_DEPTH} levels")
        model, fields = document.get("first_written_for"), document["fields"]
        sizes = {name: document[name] for name in _PARALLEL_SIZES if name in document}
        if isinstance(fields.get("ranks"), list) and len(fields["ranks"]) == 1:
            sizes = dict.fromkeys(_PARALLEL_SIZES, 1)
        return cls(namespace, model if isinstance(model, str) else None, fields, sizes)

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        """Read the manifest in a namespace's directory. A `ValueError` says why it is unusable."""
        try:
            with names.open_regular(directory / names.MANIFEST) as file:
                return cls.parse(directory.name, file.read(_MAX_FILE_BYTES + 1))
        except OSError as error:
            if names.is_gone(error):
                raise ValueError("it has no manifest") from None
            raise ValueError(f"its manifest cannot be read: {error.strerror}") from None


class Difference(NamedTuple):
    """A field with different values in two manifests. `field` is a path: "ranks[0].weights"."""

    field: str
    ours: object
    theirs: object

    def __str__(self) -> str:
        return f"{self.field} is {_short_json(self.ours)}, not {_short_json(self.theirs)}"


class Match(NamedTuple):
    """The comparison of our namespace with another."""

    ours: Manifest
    theirs: Manifest
    differences: list[Difference]

    @property
    def same_model(self) -> bool:
        return self.ours.model is not None and self.ours.model == self.theirs.model

    @property
    def is_near(self) -> bool:
        """Whether the two are so alike that a user may have expected them to share blocks."""
        return self.same_model or len(self.differences) <= _NEAR_FIELDS

    def describe(self, limit: int) -> list[str]:
        """A line for each of the first `limit` differences, which names its flag or setting."""
        engine = self.ours.fields.get("engine")
        lines = [
            str(each._replace(field=field_labels.label_of(each.field, engine)))
            for each in self.differences[:limit]
        ]
        if more := len(self.differences) - len(lines):
            lines.append(f"and {more} more")
        return lines


def nearest(
    ours: Manifest,
    others: Iterable[Manifest],
    align: Callable[[Manifest, Manifest], tuple[Manifest, Manifest]] | None = None,
) -> Match | None:
    """The other namespace that is most like ours, or None if there is no other.

    `align` removes from each pair of manifests whatever is not to be compared.
    """
    matches = [
        Match(ours, other, differences(*(align(ours, other) if align else (ours, other))))
        for other in others
        if other.namespace != ours.namespace
    ]
    return min(
        matches, key=lambda m: (not m.is_near, len(m.differences), not m.same_model), default=None
    )


def differences(ours: Manifest, theirs: Manifest) -> list[Difference]:
    """The differences between two manifests, with the likeliest cause first.

    A difference that repeats for each rank or layer is listed once. For example, "ranks[0].weights"
    stands for "ranks[1].weights" too.
    """
    first: dict[str, Difference] = {}
    for found in itertools.islice(_compare("", ours.fields, theirs.fields), _MAX_DIFFERENCES):
        first.setdefault(re.sub(r"\[\d+\]", "", found.field), found)
    # SGLang's `attention_ranks` adds nothing if it differs exactly as the number of ranks does.
    ranks, attention = first.get("len(ranks)"), first.get("attention_ranks")
    if ranks and attention and (attention.ours, attention.theirs) == (ranks.ours, ranks.theirs):
        del first["attention_ranks"]
    # A parallel size that differs says more than the number of ranks, so it replaces that.
    if ours.parallel_sizes and theirs.parallel_sizes:
        for found in _compare("", ours.parallel_sizes, theirs.parallel_sizes):
            first.pop("len(ranks)", None)
            first[found.field] = found
    return sorted(first.values(), key=lambda found: field_labels.sort_key(found.field))


def read_all(root: str, stored_as: names.Format) -> list[Manifest]:
    """A format's usable manifests under a storage directory. This blocks if the mount is stuck."""
    return list(_readable(names.directories(Path(root, stored_as.top), names.NAMESPACE)))


def log_near_match(
    root: str, namespace: str, text: str, stored_as: names.Format = names.FORMAT_1
) -> None:
    """Warn if a new namespace, whose manifest is `text`, nearly matches one under `root`.

    This reads every manifest there, and blocks if the mount is stuck.
    """
    try:
        ours = Manifest.parse(namespace, text)
        match = nearest(ours, read_all(root, stored_as))
    except (OSError, ValueError) as error:
        logger.warning("cannot compare the namespace with the others in %s: %s", root, error)
        return
    if match is None or not match.is_near:
        return
    lines = match.describe(_LOGGED_FIELDS)
    logger.warning(
        "namespace %s is new, and shares no blocks with %s, because %s. See: "
        "ucm-adapt store explain %s",
        *(namespace, match.theirs.namespace, "; ".join(lines) or "its keys differ", root),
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
            inner = f"{path}.{key[:_MAX_KEY_LENGTH]}" if path else key[:_MAX_KEY_LENGTH]
            if (key in ours and key in theirs) or key in field_labels.OMITTED_IF_EMPTY:
                yield from _compare(inner, ours.get(key, {}), theirs.get(key, {}))
            else:
                yield Difference(inner, ours.get(key, "(absent)"), theirs.get(key, "(absent)"))
    elif isinstance(ours, list) and isinstance(theirs, list):
        if len(ours) != len(theirs):
            yield Difference(f"len({path})", len(ours), len(theirs))
        else:
            for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
                yield from _compare(f"{path}[{index}]", one, other)
    # Python finds 1, 1.0 and True equal, but they give different namespace ids.
    elif repr(ours) != repr(theirs):
        yield Difference(path, ours, theirs)


def _short_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
