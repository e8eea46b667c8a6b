"""A launch and its verdict, as plain data. The field names are the keys of the JSON output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from ucm_adapt.tools.doctor.model.gpus import Gpu


class Launch(NamedTuple):
    engine: str
    model: str
    flags: Sequence[str]
    gpu: Gpu


class Outcome(str, Enum):
    """What would become of the launch."""

    CACHED = "cached"
    # The server would start, but its flags name another cache and not ours.
    BYPASSED = "bypassed"
    REFUSED = "refused"
    # The flags pass our rules, but the model could not be built to have its layers judged.
    UNDECIDED = "undecided"


class Unit(str, Enum):
    """What a hit needs of a cache: every token's bytes, or one window or state at its end."""

    TOKEN = "token"
    WINDOW = "window"
    STATE = "state"


@dataclass(frozen=True)
class Cache:
    """What the layers of one kind keep."""

    kind: str
    unit: Unit
    # The bytes of one unit in the store, where what is equal on several ranks is written once.
    stored_bytes: float
    rank_bytes: float
    window_tokens: int | None = None


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    caches: tuple[Cache, ...] = ()
    # The inputs that the launch accepts, but with which a request would bypass the cache.
    bypasses: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()

    def stored_bytes(self, unit: Unit) -> int:
        """The bytes of a token, a window or a state, in all the caches."""
        return round(sum(cache.stored_bytes for cache in self.caches if cache.unit is unit))

    def stopped_by(self, cause: str) -> Verdict:
        """The verdict on a start that failed in the engine's own code."""
        reason = (
            f"the engine stopped before it had built its KV cache: {cause}\n"
            "Either a server would stop there too, or that step needs a real GPU."
        )
        return replace(self, outcome=Outcome.UNDECIDED, reason=reason)


def merged(caches: Iterable[Cache]) -> tuple[Cache, ...]:
    """Adds up the caches that differ only in their size, and puts those of a token first."""
    sums: dict[Cache, Cache] = {}
    for cache in caches:
        empty = replace(cache, stored_bytes=0, rank_bytes=0)
        earlier = sums.get(empty, empty)
        sums[empty] = replace(
            cache,
            stored_bytes=earlier.stored_bytes + cache.stored_bytes,
            rank_bytes=earlier.rank_bytes + cache.rank_bytes,
        )
    return tuple(sorted(sums.values(), key=lambda cache: list(Unit).index(cache.unit)))
