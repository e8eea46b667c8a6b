"""Reads a size as people write it, for every setting and flag that takes one."""

from __future__ import annotations

import re
from fractions import Fraction

MIB, GIB = 1 << 20, 1 << 30

_PREFIXES = "kmgtpe"
_SIZE = re.compile(
    r"(?P<number>\+?(?:[0-9]+(?:_[0-9]{3})*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?)\s?"
    rf"(?P<unit>(?P<prefix>[{_PREFIXES}])i?b?|b|bytes?)?"
)
_LONGEST = 64


def parse_size(text: str, bare_unit: int | None = None) -> Fraction:
    """The exact bytes in `500G`, `500Gi`, `500 GB` or `500GiB`, which are all the same.

    Every prefix is a power of 1024, as the `gb` in our settings' names is. A number without a unit
    counts in `bare_unit` bytes, and if that is None, only 0 may go without. Raises ValueError.
    """
    found = _SIZE.fullmatch(text.strip().lower()) if len(text) <= _LONGEST else None
    if found is None:
        raise ValueError(f"{text[:_LONGEST]!r} is not a size")
    number = Fraction(found["number"].replace("_", ""))
    if found["prefix"]:
        return number * (1024 << 10 * _PREFIXES.index(found["prefix"]))
    if found["unit"] or not number:
        return number
    if bare_unit is None:
        raise ValueError(f"{text!r} has no unit")
    return number * bare_unit
