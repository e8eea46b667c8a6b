"""Applies the rule of `ucm_adapt.hits` to one of HiCache's pools."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ucm_adapt.hits import StoredBlocks


def ends(stored: Sequence[bool], needed: int | None) -> set[int]:
    """The lengths, in pages, at which this pool lets a hit end.

    `stored` says for each page of the prompt whether the pool has it. A hit needs its last `needed`
    pages, which is 1 for a Mamba-family state, or every page if that is None.
    """
    if needed is None:  # as with full attention, a hit can end anywhere before the first gap
        return set(range(1, [*stored, False].index(False) + 1))
    pages = StoredBlocks({"pool": lambda end: range(max(end - needed, 0), end)})
    pages.add("pool", itertools.compress(itertools.count(), stored))
    return set(pages.hit_ends(itertools.compress(itertools.count(1), stored)))
