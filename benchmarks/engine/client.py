"""Times requests to a server, and checks that each one hit or missed as intended."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tests.cpu_engines.server import Server
from ucm_adapt.tools.bench.workload import BenchError, seconds

# This pause lets the last request's saves finish, so that they do not slow the next sample.
_SETTLE_S = 0.2
_RESET_TIMEOUT_S = 60


class Client:
    """A client of one server. `name` says which connector the server has."""

    def __init__(self, name: str, server: Server) -> None:
        self.name = name
        self._server = server

    def miss(self, prompt: Sequence[int]) -> float:
        """Returns the seconds to the first token of a prompt that is not cached."""
        time.sleep(_SETTLE_S)
        return self._complete(prompt, new_tokens=1, cached=0)

    def hit(self, prompt: Sequence[int]) -> float:
        """Returns the seconds to the first token, with all but one token from the connector."""
        self._empty_prefix_cache()
        time.sleep(_SETTLE_S)
        return self._complete(prompt, new_tokens=1, cached=len(prompt) - 1)

    def concurrent_misses(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> float:
        """Sends uncached prompts all at once, and returns the seconds until all are answered."""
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
        """Resets vLLM's prefix cache, and retries, since vLLM refuses while a save pins blocks."""
        deadline = time.monotonic() + _RESET_TIMEOUT_S
        while time.monotonic() < deadline:
            with self._server.post("/reset_prefix_cache", {}) as response:
                if json.load(response)["success"]:
                    return
            time.sleep(_SETTLE_S)
        raise BenchError(f"{self.name} would not empty its prefix cache")
