"""Each engine's start, as far as its KV cache. Import a module only once the simulation runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from ucm_adapt.tools.doctor.model.verdict import Cache

STARTS = {"vllm": f"{__name__}.vllm:VllmStart", "sglang": f"{__name__}.sglang:SglangStart"}
ONE_STAGE = "one pipeline stage has all the layers, so a real rank holds less"


class Start(Protocol):
    """A simulated start, in two steps. Either raises a `UcmError` where a server would."""

    # What the start has taken for granted so far, in words.
    assumptions: list[str]
    bypasses: list[str]  # as in `Verdict`

    def configure(
        self, model: str, flags: Sequence[str], settings: Mapping[str, object]
    ) -> str | None:
        """Reads the flags and the model's configuration.

        If the flags name no cache, ours is added with `settings`. If they name another and not
        ours, this returns a sentence that says so.
        """

    def build(self) -> list[Cache]:
        """Builds the model's layers and its KV cache, and returns what would be stored of that."""
