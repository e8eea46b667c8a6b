"""What the scheduler side tells the planner about a request and its steps, in our own types."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucm_adapt.keys import Medium


class LoraAdapter(NamedTuple):
    """A request's LoRA adapter."""

    id: int
    name: str  # vLLM's prefix cache knows the adapter by this, and in newer releases by its path
    source: Any  # vLLM's `LoRARequest`, which a worker needs in order to read the weights


class Inputs(NamedTuple):
    """Everything that shapes a request's KV."""

    tokens: Sequence[int]  # vLLM's own list, which grows as the request generates
    salt: str | None = None
    media: Sequence[Medium] = ()
    adapter: LoraAdapter | None = None
    save_limit: int = sys.maxsize  # only the KV of this many leading tokens may be saved

    def with_save_limit(self, tokens: int) -> Inputs:
        """The same inputs, with no more than `tokens` to be saved."""
        return self._replace(save_limit=min(self.save_limit, tokens))


class Checkpoint(NamedTuple):
    """A block outside the request's table, in which a step leaves a state that it runs past."""

    group: int
    block_id: int
    offset: int  # how many of the step's tokens the state includes
