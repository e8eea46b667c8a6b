"""Times requests to a server, and checks that each hit or missed as it was meant to."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tests.cpu_engines.server import Server
from ucm_adapt.tools.bench.workload import BenchError, seconds

# Lets the last request's saves end, so that they are not charged to another server's turn.
_SETTLE_S = 0.2
_RESET_TIMEOUT_S = 60


class Client:
    def __init__(self, name: str, server: Server) -> None:
        self.name = name
        self._server = server

    def miss(self, prompt: Sequence[int]) -> float:
        """Seconds to the first token."""
        time.sleep(_SETTLE_S)
        return self._complete(prompt, new_tokens=1, cached=0)

    def hit(self, prompt: Sequence[int]) -> float:
        """The same, when all but the last token has to come from the connector."""
        self._empty_prefix_cache()
        time.sleep(_SETTLE_S)
        return self._complete(prompt, new_tokens=1, cached=len(prompt) - 1)

    def run_of_misses(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> float:
        """Seconds to answer them all, when they are sent at once."""
        time.sleep(_SETTLE_S)
        with ThreadPoolExecutor(len(prompts)) as pool:
            return seconds(
                lambda: list(pool.map(lambda p: self._complete(p, new_tokens, 0), prompts))
            )

    def _complete(self, prompt: Sequence[int], new_tokens: int, cached: int) -> float:
        body = {
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started = time.perf_counter()
        with self._server.post("/v1/completions", body) as stream:
            chunks = [(time.perf_counter(), line) for line in stream if line.startswith(b"data: {")]
        usage = json.loads(chunks[-1][1].removeprefix(b"data: "))["usage"]
        found = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if found != cached:
            raise BenchError(f"{self.name} had {found} tokens of a prompt cached, not {cached}")
        return chunks[0][0] - started

    def _empty_prefix_cache(self) -> None:
        """The engine refuses while a save holds blocks."""
        deadline = time.monotonic() + _RESET_TIMEOUT_S
        while time.monotonic() < deadline:
            with self._server.post("/reset_prefix_cache", {}) as response:
                if json.load(response)["success"]:
                    return
            time.sleep(_SETTLE_S)
        raise BenchError(f"{self.name} would not empty its prefix cache")
