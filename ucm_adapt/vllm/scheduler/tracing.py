"""Records vLLM's requests in a trace, for `ucm-adapt replay`."""

from __future__ import annotations

from collections.abc import Sequence

from ucm_adapt.config import Settings
from ucm_adapt.keys import Chain
from ucm_adapt.traces import BLOCK_TOKENS, Line, open_recorder
from ucm_adapt.vllm.planner.inputs import Inputs


class Tracing:
    """Holds each running request's line. Without `enable_record_traces`, it does nothing."""

    def __init__(self, settings: Settings) -> None:
        self._lines: dict[str, Line] = {}
        self._recorder = open_recorder(settings)

    def begin(
        self, request_id: str, namespace: bytes, inputs: Inputs, prompt: Sequence[int]
    ) -> None:
        """Starts a request's line. Its block ids cover the salt, the LoRA adapter and any media."""
        if self._recorder is not None:
            # A trace knows a LoRA adapter by its name, since the workers may not have hashed the
            # weights yet. That is safe, because no answer depends on a trace.
            names = [inputs.adapter.name.encode("utf-8", "surrogatepass")] if inputs.adapter else []
            chain = Chain(namespace, BLOCK_TOKENS, inputs.salt, adapter=names, media=inputs.media)
            self._lines[request_id] = self._recorder.begin(chain, prompt)

    def end(self, request_id: str, output_tokens: int) -> None:
        if (line := self._lines.pop(request_id, None)) is not None:
            line.output_length = output_tokens

    def close(self, timeout: float) -> None:
        if self._recorder is not None:
            self._recorder.close(timeout)
