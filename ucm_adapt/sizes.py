"""The one parser of sizes, used by every setting and flag that takes a size."""

from __future__ import annotations

import re
from fractions import Fraction

MIB, GIB = 1 << 20, 1 << 30

_PREFIXES = "kmgtpe"
_SIZE = re.compile(
    r"(?P<number>\+?(?:[0-9]+(?:_[0-9]{3})*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?)\s?"
    rf"(?P<unit>(?P<prefix>[{_PREFIXES}])i?b?|b|bytes?)?"
)
_MAX_LENGTH = 64


def parse_size(text: str, bare_unit: int | None = None) -> Fraction:
    """Returns the exact number of bytes in `text`, or raises ValueError if it is not a size.

    Every prefix is a power of 1024, like the `gb` in the names of our settings. So `500G`, `500Gi`,
    `500 GB` and `500GiB` are all the same size. A number without a unit is multiplied by
    `bare_unit`. If `bare_unit` is None, every number but 0 needs a unit.
    """
    found = _SIZE.fullmatch(text.strip().lower()) if len(text) <= _MAX_LENGTH else None
    if found is None:
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a size")
    number = Fraction(found["number"].replace("_", ""))
    if found["prefix"]:
        return number * (1024 << 10 * _PREFIXES.index(found["prefix"]))
    if found["unit"] or not number:
        return number
    if bare_unit is None:
        raise ValueError(f"{text!r} has no unit")
    return number * bare_unit
