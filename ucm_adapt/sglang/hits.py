"""Where a hit can end, for a model that keeps state beside its KV."""

from __future__ import annotations

from collections.abc import Sequence


def ends(stored: Sequence[bool], needed: int | None) -> set[int]:
    """The lengths, in pages, whose last `needed` pages are all stored. None needs every page."""
    found, run = set(), 0
    for length, is_stored in enumerate(stored, 1):
        run = run + 1 if is_stored else 0
        if run >= min(needed or length, length):
            found.add(length)
    return found
