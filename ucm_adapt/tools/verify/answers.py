"""Measures how far apart two greedy answers to the same prompt are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class GeneratedToken(NamedTuple):
    """One token of an answer, with its log-probability."""

    token: str
    logprob: float
    # The most likely tokens at this position, with their log-probabilities.
    top_logprobs: dict[str, float]

    def lead_over(self, token: str) -> float:
        """Returns a lower bound on how much more likely this token was than `token`.

        A token that is not in `top_logprobs` is at most as likely as the least likely one there.
        """
        least_likely = min(self.top_logprobs.values(), default=-math.inf)
        return self.logprob - self.top_logprobs.get(token, least_likely)


def distance(one: Sequence[GeneratedToken], other: Sequence[GeneratedToken]) -> float:
    """Returns the largest difference in a log-probability, up to the first differing token.

    Rounding can flip a near tie, so a differing token counts only by its lead over the other
    answer's token. If one answer had `a` at -1.00 and `b` at -1.01, and the other the reverse, the
    distance is 0.01. Later tokens follow different prefixes, and are not compared. Answers of
    different lengths, or with a NaN, are infinitely far apart.
    """
    differences = [0.0 if len(one) == len(other) else math.inf]
    for a, b in zip(one, other, strict=False):
        differences.append(abs(a.logprob - b.logprob))
        if a.token != b.token:
            differences += [a.lead_over(b.token), b.lead_over(a.token)]
            break
    return math.inf if any(map(math.isnan, differences)) else max(differences)
