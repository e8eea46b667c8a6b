"""Times hits on links that are slower and faster than prefill, on the simulated server."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.fleet.contenders import NoCache, Ours
from benchmarks.fleet.hardware import INSTANT_GPU, TOKEN_BYTES, Storage
from benchmarks.fleet.requests import Arrival
from benchmarks.fleet.simulator import Simulator, in_memory
from benchmarks.results import Row, at_most
from ucm_adapt.cli.arguments import count
from ucm_adapt.store.options import PIPELINES
from ucm_adapt.tools.bench.workload import BenchError

if TYPE_CHECKING:
    from benchmarks.fleet.server import Server

TOKENS = 32_768
BURST = 7
OPERATION_S = 0.001


class Case(NamedTuple):
    """`rounds` times, so many requests arrive at once, each with a stored prompt of its own."""

    bytes_per_s: float | None  # None stands for a server without our connector
    requests: int
    rounds: int
    pipeline: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=count, default=4, help="after the first, for one hit")
    parser.add_argument("--pipeline", choices=(PIPELINES[0], "Posix"), default=PIPELINES[0])
    parser.add_argument("--at-once", type=count, default=2, help="each run takes about 1 GB")


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    single = {
        rate: Case(rate, 1, 1 + args.rounds, args.pipeline) for rate in (None, 1.25e9, 125e6, 10e9)
    }
    burst = {rate: Case(rate, BURST, 2, args.pipeline) for rate in (None, 0.5e9)}
    cases = [*burst.values(), *single.values()]
    with Simulator(scratch) as simulator:
        seconds = dict(zip(cases, simulator.map(_serve, cases, args.at_once), strict=True))

    def rows(work: str, case: Case, baseline: str, reference: float, limit: float) -> Iterator[Row]:
        first, *later = seconds[case]
        yield Row(work, "s", mean(later), baseline, reference, at_most(limit))
        if len(later) > 1:
            yield Row(f"{work}: the slowest", "s", max(later), baseline, reference, None)
        # A burst lasts long enough to make up for the time in which the link is measured.
        target = at_most(limit) if case.requests > 1 else None
        yield Row(f"{work}: before the link is measured", "s", first, baseline, reference, target)

    computed = mean(seconds[single[None]])
    yield from rows("A 32k hit at 1.25 GB/s", single[1.25e9], "computing", computed, 1.1)
    yield from rows("A 32k hit at 125 MB/s", single[125e6], "computing", computed, 1.1)
    computed = mean(seconds[burst[None]])
    yield from rows("Seven such hits at 0.5 GB/s", burst[0.5e9], "computing", computed, 1)
    bytes_s = TOKENS * TOKEN_BYTES / 10e9
    yield from rows("A 32k hit at 10 GB/s", single[10e9], "its bytes", bytes_s, 1.15)


def _serve(case: Case) -> list[float]:
    """Returns the time of each round, until its last request has its first token."""
    from benchmarks.fleet.server import serving

    tokens = itertools.count(1)
    rounds = [
        [Arrival(0, [next(tokens)] * TOKENS) for _ in range(case.requests)]
        for _ in range(case.rounds)
    ]
    with in_memory() as directory:
        if case.bytes_per_s is None:
            with serving(NoCache(), directory, None) as server:
                return [_time(server, arrivals, case) for arrivals in rounds]
        ours = Ours({"store_pipeline": case.pipeline})
        with serving(ours, directory, None, INSTANT_GPU) as server:
            for arrival in itertools.chain(*rounds):
                server.serve([arrival])
                server.settle()
        with serving(ours, directory, Storage("", OPERATION_S, case.bytes_per_s)) as server:
            # One miss shows the server how fast it prefills.
            server.serve([Arrival(0, [next(tokens)] * TOKENS)])
            return [_time(server, arrivals, case) for arrivals in rounds]


def _time(server: Server, arrivals: Sequence[Arrival], case: Case) -> float:
    server.forget()
    answers = server.serve(arrivals)
    waits = [answer.first_token_s for answer in answers if answer.first_token_s is not None]
    if len(waits) < len(answers):
        raise BenchError("a simulated request was not answered")
    loaded = ", ".join(str(answer.cached_tokens) for answer in answers)
    link = f"{case.bytes_per_s / 1e9:g} GB/s" if case.bytes_per_s else "No cache"
    print(f"{link}: {max(waits):.3f} s; tokens loaded: {loaded}", file=sys.stderr, flush=True)
    return max(waits)
