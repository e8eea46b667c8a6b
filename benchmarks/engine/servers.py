"""Times hits and misses through `vllm serve`. Two servers run at once, and alternate."""

from __future__ import annotations

import contextlib
import json
import random
import sys
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.engine.client import Client
from benchmarks.model import BLOCK_TOKENS
from benchmarks.results import Row, at_least, at_most
from benchmarks.sampling import Samples
from tests.cpu_engines.server import Server, connector
from ucm_adapt.sizes import GIB

OURS, OFFLOADING, PLAIN = "ucm-adapt", "OffloadingConnector", "no connector"

# A memory tier holds fewer than two prompts. So by the time that one of the three is sent again, it
# has been evicted, and has to be loaded from files.
HIT_PROMPTS = 3
TIER_PROMPTS = 1.5
CONCURRENT_MISSES = 4
NEW_TOKENS = 8


class Launcher:
    """Starts vLLM servers that differ only in their connector."""

    def __init__(self, checkpoint: Path, scratch: Path, hit_tokens: int, miss_tokens: int) -> None:
        self._scratch = scratch
        self._engine_id = str(uuid.uuid4())
        self._model = checkpoint
        self._max_tokens = max(hit_tokens, miss_tokens) + 2 * BLOCK_TOKENS
        config = json.loads((checkpoint / "config.json").read_text())
        head_dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        head_bytes = 4 * head_dim  # The servers run in float32.
        token_bytes = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_bytes
        self._tier_bytes = int(TIER_PROMPTS * hit_tokens * token_bytes)

    @contextlib.contextmanager
    def start(self, name: str) -> Iterator[Client]:
        print(f"Starting vLLM with {name}", file=sys.stderr)
        flags = ("--block-size", BLOCK_TOKENS, "--max-model-len", self._max_tokens)
        env = {
            "ENABLE_UCM_PATCH": str(int(name == OURS)),
            "UC_LOGGER_LEVEL": "info",
            # This variable turns on the route /reset_prefix_cache.
            "VLLM_SERVER_DEV_MODE": "1",
        }
        server = Server(
            self._model,
            self._connector(name),
            *flags,
            "--enable-prefix-caching",
            "--enable-prompt-tokens-details",
            directory=self._scratch,
            env=env,
        )
        try:
            with server:
                client = Client(name, server)
                # A server's first request is slow, so it is not timed.
                client.concurrent_misses([_prompt(BLOCK_TOKENS + 1)], 2)
                yield client
        finally:
            # OffloadingConnector leaves its shared memory behind when its server is terminated.
            if name == OFFLOADING:
                for region in Path("/dev/shm").glob(f"vllm_offload_{self._engine_id}*"):
                    region.unlink()

    def _connector(self, name: str) -> object:
        if name == PLAIN:
            return None
        root = self._scratch / name
        root.mkdir()
        if name == OURS:
            tier_gb = self._tier_bytes / GIB
            return connector({"storage_backends": str(root), "cache_buffer_capacity_gb": tier_gb})
        return {
            "kv_connector": OFFLOADING,
            "kv_role": "kv_both",
            "engine_id": self._engine_id,
            "kv_connector_extra_config": {
                "spec_name": "TieringOffloadingSpec",
                "cpu_bytes_to_use": self._tier_bytes,
                "secondary_tiers": [{"type": "fs", "root_dir": str(root)}],
            },
        }


def hits(ours: Client, peer: Client, tokens: int, rounds: int) -> Iterator[Row]:
    """Compares the time to the first token of a hit with that of OffloadingConnector."""
    # With whole blocks and one more token, both connectors leave exactly one token to compute.
    stored = tokens - tokens % BLOCK_TOKENS
    prompts = [_prompt(stored + 1) for _ in range(HIT_PROMPTS)]
    for prompt in prompts:
        ours.miss(prompt)
        peer.miss(prompt)
    tiers = {"files": Samples(), "memory": Samples()}
    for prompt in prompts * rounds:
        # The first hit comes from files, and brings the prompt into memory for the second.
        for samples in tiers.values():
            samples.collect({client.name: partial(client.hit, prompt) for client in (ours, peer)})
    for tier, samples in tiers.items():
        work = f"First token, a hit of {stored} tokens in {tier}"
        our_ms, peer_ms = (1e3 * samples.median(client.name) for client in (ours, peer))
        yield Row(work, "ms", our_ms, peer.name, peer_ms, at_most(1))


def misses(ours: Client, plain: Client, tokens: int, rounds: int) -> Iterator[Row]:
    """Compares the throughput and the first token of misses with those of no connector."""
    clients, alone, together = (ours, plain), Samples(), Samples()
    for _ in range(rounds):
        for prompt in (_prompt(tokens), _prompt(tokens)):
            alone.collect({client.name: partial(client.miss, prompt) for client in clients})
        prompts = [_prompt(tokens) for _ in range(CONCURRENT_MISSES)]
        together.collect(
            {c.name: partial(c.concurrent_misses, prompts, NEW_TOKENS) for c in clients}
        )

    total = CONCURRENT_MISSES * (tokens + NEW_TOKENS)
    our_rate, plain_rate = (total / together.median(client.name) for client in clients)
    yield Row("Throughput, misses", "tokens/s", our_rate, plain.name, plain_rate, at_least(0.98))
    our_ms, plain_ms = (1e3 * alone.median(client.name) for client in clients)
    work = f"First token, a miss of {tokens} tokens"
    yield Row(work, "ms", our_ms, plain.name, plain_ms, at_most(1.02))


def _prompt(tokens: int) -> list[int]:
    """Returns a new prompt, with ids that the tests' tiny models have too."""
    # This has a generator of its own, because vLLM seeds the global one and prompts would repeat.
    return random.Random().choices(range(1, 256), k=tokens)
