"""Times the planner's lookups at TP 8, on storage that takes 1 ms for each file operation."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import planning
from benchmarks.results import Row, at_least, at_most
from ucm_adapt.cli.arguments import count
from ucm_adapt.store import Faults, Store, StoreConfig
from ucm_adapt.tools.bench.workload import BenchError
from ucm_adapt.vllm.planner.inputs import Inputs

RANKS = 8
K = 1024
# Every prompt has this many tokens more than its name says, so that it ends in a tail.
TAIL_TOKENS = 100
# The miss arrives when the long lookup has begun this many calls, and so is at full speed.
HEAD_START_CALLS = 100

_Prompts = Sequence[Sequence[int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lookup-rounds", type=count, default=9)


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    longest = planning.random_tokens(128 * K + TAIL_TOKENS)
    cases: list[tuple[str, _Prompts, int]] = [
        ("32k tokens", [longest[: 32 * K + TAIL_TOKENS]], 50),
        ("128k tokens", [longest], 150),
        (
            "eight of 8k at once",
            [planning.random_tokens(8 * K + TAIL_TOKENS) for _ in range(8)],
            100,
        ),
    ]
    stored = [tokens for _, prompts, _ in cases for tokens in prompts]
    planning.store_tiny(scratch, stored, RANKS)
    faults, rounds = Faults(), range(args.lookup_rounds)
    faults.inject("*", delay_ms=1)
    with Store(StoreConfig([str(scratch)]).for_lookups(), faults=faults) as store:
        shares = []
        # The planner samples shards by default, but layerwise loads need an exact lookup.
        for label, layerwise in (("", False), (", exact", True)):
            for work, prompts, target_ms in cases:
                times, found = zip(*(_find(store, prompts, layerwise) for _ in rounds), strict=True)
                shares += found
                yield _timed(f"Lookup at TP 8, {work}{label}", times, target_ms)
        work = "Found by the deadline, in the worst of those lookups"
        yield Row(work, "%", 100 * min(shares), "stored", 100, at_least(1))
        waits = [_miss_behind(store, faults, longest[: 64 * K + 1]) for _ in rounds]
        yield _timed("A miss behind a lookup of 64k tokens", waits, 10)


def _timed(work: str, seconds: Sequence[float], target_ms: int) -> Row:
    return Row(work, "ms", 1e3 * statistics.median(seconds), "the budget", target_ms, at_most(1))


def _find(store: Store, prompts: _Prompts, layerwise: bool) -> tuple[float, float]:
    """Returns the seconds from the prompts' arrival to the last answer, and the share found."""
    planner = planning.new_planner(store, RANKS, layerwise)
    started = time.perf_counter()
    for number, tokens in enumerate(prompts):
        planner.add_request(str(number), Inputs(tokens), may_load=True)
    found = sum(planning.await_match(planner, str(n), tokens) for n, tokens in enumerate(prompts))
    return time.perf_counter() - started, found / sum(map(planning.loadable, prompts))


def _miss_behind(store: Store, faults: Faults, stored: Sequence[int]) -> float:
    """Returns the seconds for which a new prompt waits behind an exact lookup, the slower kind."""
    planner, new = planning.new_planner(store, RANKS, layerwise=True), planning.random_tokens(K)
    calls = faults.calls("stat")
    planner.add_request("long", Inputs(stored), may_load=True)
    while faults.calls("stat") < calls + HEAD_START_CALLS:
        if planner.match("long", len(stored), 0) is not None:
            raise BenchError("the long lookup ended before the miss could arrive")
        time.sleep(1e-4)
    started = time.perf_counter()
    planner.add_request("miss", Inputs(new), may_load=True)
    planning.expect_match(planner, "miss", new, 0)
    waited = time.perf_counter() - started
    planning.await_match(planner, "long", stored)
    return waited
