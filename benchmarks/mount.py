"""A real vLLM server whose store is on a FUSE mount that is slow, or that hangs."""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.results import Row, at_most
from tests.cpu_engines.server import Server, connector
from ucm_adapt.cli.arguments import count
from ucm_adapt.store import StoreConfig

BLOCK_TOKENS = 16
DELAYS = {"healthy": 0.0, "50 ms an operation": 0.05, "hung": math.inf}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--tokens", type=count, default=30, help="to decode in each sample")


def _decode_beside_a_hit(
    server: Server, tokens: int, stored_prompt: list[int]
) -> tuple[list[float], float]:
    """Decodes one request, and sends a second with a stored prompt after the first token.

    Returns the first request's times between tokens, and the time that the second request took.
    """

    def ask() -> float:
        started = time.perf_counter()
        server.post("/v1/completions", {"prompt": stored_prompt, "max_tokens": 1}).close()
        return time.perf_counter() - started

    body = {"prompt": [1], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool, server.post("/v1/completions", body) as stream:
        times: list[float] = []
        for line in stream:
            if line.startswith(b"data: {"):
                if not times:
                    waited = pool.submit(ask)
                times.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(times)], waited.result()


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    from tests.cpu_engines.models import make_model
    from tests.engines.support.oracle import prompt
    from tests.mounts.fuse_mount import Mount

    model, stored = make_model(scratch / "model"), prompt(6 * BLOCK_TOKENS + 1)
    (scratch / "store").mkdir()
    gaps: dict[str, list[float]] = {name: [] for name in DELAYS}
    waits: dict[str, list[float]] = {name: [] for name in DELAYS}
    with Mount(scratch / "store", scratch / "mount") as mount:
        # With no memory tier and no prefix cache, every hit has to come through the mount.
        config = connector({"storage_backends": str(mount.point), "store_pipeline": "Posix"})
        flags = ("--block-size", BLOCK_TOKENS, "--no-enable-prefix-caching")
        with Server(model, config, *flags, directory=scratch) as server:
            _decode_beside_a_hit(server, args.tokens, stored)
            for _, (name, delay) in itertools.product(range(args.rounds), DELAYS.items()):
                mount.delay(delay)
                new_gaps, waited = _decode_beside_a_hit(server, args.tokens, stored)
                gaps[name] += new_gaps
                waits[name].append(waited)
                mount.delay(0)
                # The pause lets the store's circuit breaker close again.
                time.sleep(6 if math.isinf(delay) else 1)

    healthy = 1e3 * statistics.median(gaps.pop("healthy"))
    deadline = (StoreConfig.lookup_timeout_ms + StoreConfig.timeout_ms) / 1e3
    for name, each in gaps.items():
        between = 1e3 * statistics.median(each)
        yield Row(f"Time between tokens, {name}", "ms", between, "healthy", healthy, at_most(1.05))
        yield Row(
            f"Longest answer, {name}", "s", max(waits[name]), "deadlines", deadline, at_most(1)
        )
