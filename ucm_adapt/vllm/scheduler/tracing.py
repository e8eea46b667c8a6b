"""Gives the trace recorder each request, with all that tells its KV from another's."""

from __future__ import annotations

from collections.abc import Sequence

from ucm_adapt.config import Settings
from ucm_adapt.keys import Chain
from ucm_adapt.traces import BLOCK_TOKENS, Line, open_recorder
from ucm_adapt.vllm.planner.inputs import Inputs


class Tracing:
    """Does nothing without `enable_record_traces`."""

    def __init__(self, settings: Settings) -> None:
        self._lines: dict[str, Line] = {}
        self._recorder = open_recorder(settings)

    def begin(
        self, request_id: str, namespace: bytes, inputs: Inputs, prompt: Sequence[int]
    ) -> None:
        if self._recorder is not None:
            # By name: its weights may be yet to be hashed, and no answer depends on a trace.
            names = [inputs.adapter.name.encode("utf-8", "surrogatepass")] if inputs.adapter else []
            chain = Chain(namespace, BLOCK_TOKENS, inputs.salt, adapter=names, media=inputs.media)
            self._lines[request_id] = self._recorder.begin(chain, prompt)

    def end(self, request_id: str, output_tokens: int) -> None:
        if (line := self._lines.pop(request_id, None)) is not None:
            line.output_length = output_tokens

    def close(self, timeout: float) -> None:
        if self._recorder is not None:
            self._recorder.close(timeout)
