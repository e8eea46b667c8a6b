"""Our connector in real vLLM, beside vLLM's OffloadingConnector and beside no connector."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks import model
from benchmarks.engine import servers
from benchmarks.results import Row
from ucm_adapt.cli.arguments import count

CASES = ("hits", "misses", "steps")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES)
    parser.add_argument("--rounds", type=count, default=7, help="of hits, and of misses")
    parser.add_argument("--hit-tokens", type=count, default=768, help="in a prompt that hits")
    parser.add_argument("--miss-tokens", type=count, default=128, help="in a prompt that misses")
    parser.add_argument("--running", type=count, default=256, help="requests in each timed step")
    parser.add_argument("--steps", type=count, default=256, help="scheduler steps to time")


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if {"hits", "misses"} & set(args.only):
        checkpoint = Path(model.download())
        launcher = servers.Launcher(checkpoint, scratch, args.hit_tokens, args.miss_tokens)
        with launcher.start(servers.OURS) as ours:
            if "hits" in args.only:
                with launcher.start(servers.OFFLOADING) as peer:
                    yield from servers.hits(ours, peer, args.hit_tokens, args.rounds)
            if "misses" in args.only:
                with launcher.start(servers.PLAIN) as plain:
                    yield from servers.misses(ours, plain, args.miss_tokens, args.rounds)
    if "steps" in args.only:
        # This import is late because it imports vLLM, which takes seconds.
        from benchmarks.engine import steps

        yield from steps.measure(scratch, args.running, args.steps)
