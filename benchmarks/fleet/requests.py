"""What a simulated server is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Arrival:
    """A request, which comes `at_s` seconds after the start."""

    at_s: float
    prompt: Sequence[int]
    new_tokens: int = 1


@dataclass
class Answer:
    """The times count from the request's arrival, and are None for what has not happened."""

    # The tokens that had KV, from the GPU's cache or a load, when the request first ran.
    cached_tokens: int | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    new_tokens: int = 0
