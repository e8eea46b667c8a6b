"""How far apart two greedy answers to one prompt are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Choice(NamedTuple):
    """One token of an answer. Scores are log-probabilities."""

    token: str
    score: float
    rivals: dict[str, float]  # the likeliest tokens in its place

    def lead_over(self, token: str) -> float:
        """At least. A token that is not among the rivals is no likelier than the last of them."""
        return self.score - self.rivals.get(token, min(self.rivals.values(), default=-math.inf))


def distance(one: Sequence[Choice], other: Sequence[Choice]) -> float:
    """The largest difference in a log-probability, up to where the answers part.

    Rounding can tip a near tie, so parting counts for as much as the tie was not near. What
    follows it answers another prompt.
    """
    gaps = [0.0 if len(one) == len(other) else math.inf]
    for a, b in zip(one, other, strict=False):
        gaps.append(abs(a.score - b.score))
        if a.token != b.token:
            gaps += [a.lead_over(b.token), b.lead_over(a.token)]
            break
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)
