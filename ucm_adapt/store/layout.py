"""Describes what the bytes of a block mean, in terms that no engine or parallel size changes.

A writer stores a block in its own memory's order, and puts this description in each chunk's header.
A block's bytes, part after part, are a sequence of arrays with no gaps. docs/format.md specifies
the JSON.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

VERSION = 1
ELEMENT_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
}
_CHANNEL_KINDS = ("key", "value", "latent", "rotary")


class Heads(NamedTuple):
    """The KV heads `first` to `first + held - 1`, of the `total` that the whole layer has."""

    first: int
    held: int
    total: int


@dataclass(frozen=True)
class Array:
    """The KV of some layers for one block, as a dense array. Raises `ValueError` if inconsistent.

    `axes` has the name and length of each axis, outermost first. The names are "layer", "head",
    "token" and "channel", and an axis of length 1 may be left out. A name may come more than once,
    as the digits of one index: in `(("token", 3), ("head", 2), ("token", 16), ...)` the element at
    `[1, 0, 5]` belongs to the block's token 21.

    `channels` divides the channels, as in `(("key", 128), ("value", 128))`. MLA has "latent" and
    "rotary" channels, and one head.
    """

    layers: tuple[int, ...]  # Each is an index in the whole model, whatever the pipeline stage.
    heads: Heads
    dtype: str
    axes: tuple[tuple[str, int], ...]
    channels: tuple[tuple[str, int], ...]
    draft: bool = False  # Whether these are layers of the draft model.

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENT_BYTES:
            raise ValueError(f"a layout cannot describe elements of the type {self.dtype}")
        first, held, total = self.heads
        if not 0 <= first < first + held <= total:
            raise ValueError(f"a layer of {total} KV heads has no {held} heads from head {first}")
        for name, length in self.axes:
            if name not in ("layer", "head", "token", "channel") or length < 1:
                raise ValueError(f"a layout cannot have the axis {name} of length {length}")
        for kind, count in self.channels:
            if kind not in _CHANNEL_KINDS or count < 1:
                raise ValueError(f"a layout cannot have {count} channels of the kind {kind}")
        channels = sum(count for _, count in self.channels)
        for name, count in (("layer", len(self.layers)), ("head", held), ("channel", channels)):
            if self.length(name) != count:
                raise ValueError(f"the axes {self.axes} do not hold {count} {name}s")

    def length(self, name: str) -> int:
        """The number of layers, heads, tokens or channels."""
        return math.prod(length for axis, length in self.axes if axis == name)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(length for _, length in self.axes) * ELEMENT_BYTES[self.dtype]


@dataclass(frozen=True)
class Opaque:
    """Bytes that we cannot describe, such as a recurrent state."""

    size: int


def describe(arrays: Iterable[Array | Opaque], block_bytes: int) -> str:
    """Returns the text for `Memory(layout=...)`, which is empty if the whole block is opaque.

    Raises `ValueError` unless the arrays make up exactly one block of `block_bytes`.
    """
    joined = list(_joined(arrays))
    if (size := sum(array.size for array in joined)) != block_bytes:
        raise ValueError(f"a layout of {size} bytes does not describe blocks of {block_bytes}")
    if all(isinstance(array, Opaque) for array in joined):
        return ""
    document = {"version": VERSION, "arrays": [_as_json(array) for array in joined]}
    return json.dumps(document, separators=(",", ":"))


def _joined(arrays: Iterable[Array | Opaque]) -> Iterator[Array | Opaque]:
    """Joins neighbours that differ only in their layers, so that the text is short."""
    for _, run in itertools.groupby(arrays, key=_without_layers):
        like = list(run)
        described: Sequence[Array] = [array for array in like if isinstance(array, Array)]
        if not described:
            yield Opaque(sum(array.size for array in like))
        elif len(described) == 1:
            yield described[0]
        else:
            layers = tuple(layer for array in described for layer in array.layers)
            axes = (("layer", len(described)), *described[0].axes)
            yield dataclasses.replace(described[0], layers=layers, axes=axes)


def _without_layers(array: Array | Opaque) -> object:
    if isinstance(array, Opaque):
        return None
    return array.heads, array.dtype, array.axes, array.channels, array.draft


def _as_json(array: Array | Opaque) -> dict[str, Any]:
    if isinstance(array, Opaque):
        return {"opaque": array.size}
    return vars(array) | {"heads": array.heads._asdict()}
