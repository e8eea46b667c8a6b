"""Simulates a server under a production trace, with a modelled GPU and modelled storage."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from benchmarks.fleet import sweep
from benchmarks.fleet.contenders import Contender, NoCache, Ours, Peer
from benchmarks.fleet.hardware import NFS, NVME, SLOW_LINK, Storage
from benchmarks.fleet.runs import PEAK, STEADY, Figures, Run, Runner
from benchmarks.fleet.simulator import Simulator, in_memory
from benchmarks.fleet.trace import middle_slice
from benchmarks.results import Row, at_least, at_most
from ucm_adapt.cli.arguments import count
from ucm_adapt.tools.bench.workload import BenchError

STORAGES = {"nvme": NVME, "nfs": NFS, "slow": SLOW_LINK}
# How much worse than no cache we may be, where storage is too slow to pay.
TOLERANCE = 1.1
# How far a run may fall behind the model for want of CPU, in percent.
LATE_STEPS, LATE_CALLS = 1, 5

_COSTS: Mapping[float, Sequence[sweep.Cost]] = {
    STEADY: [attrgetter("mean_s"), attrgetter("median_s"), attrgetter("p99_s")],
    PEAK: [lambda figures: -figures.tokens_per_s, attrgetter("mean_s")],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--requests", type=count, default=200)
    parser.add_argument("--sweep-requests", type=count, default=48)
    parser.add_argument("--storage", action="append", choices=STORAGES, help="default: all")
    parser.add_argument(
        "--peer-chunk-tokens",
        type=int,
        choices=sweep.CHUNK_TOKENS,
        help="give the peer this chunk size, and skip its sweep",
    )
    parser.add_argument("--at-once", type=count, default=8, help="each run takes about 1 GB")


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if min(args.requests, args.sweep_requests) < 2:
        raise BenchError("a percentile needs at least 2 requests")
    served = middle_slice(args.trace, args.requests)
    storages = [STORAGES[name] for name in STORAGES if name in (args.storage or STORAGES)]
    print(f"At best, {served.best_hit_ratio:.1%} of the prompts' tokens hit", file=sys.stderr)
    with Simulator(scratch) as simulator, in_memory() as stores:
        runner = Runner(simulator, served, stores, args.at_once)
        ours = [Run(Ours(), storage, per_s) for storage in storages for per_s in _COSTS]
        if args.peer_chunk_tokens:
            peers = {run: [Peer(args.peer_chunk_tokens)] for run in ours}
        else:
            print(f"Sweeping the peer's settings, {args.sweep_requests} requests", file=sys.stderr)
            peers = sweep.best_peers(
                lambda runs: runner.measure(runs, args.sweep_requests),
                {run: _COSTS[run.per_s] for run in ours},
            )
        print(f"Serving {args.requests} requests", file=sys.stderr)
        runs = [Run(NoCache(), None, per_s) for per_s in _COSTS]
        runs += [run._replace(contender=each) for run in ours for each in (Ours(), *peers[run])]
        figures = runner.measure(runs, args.requests)

    for storage in storages:
        yield from _rows(storage, figures)
    for work, field, limit in (
        ("Late steps", "late_share", LATE_STEPS),
        ("Late file calls", "storage_lateness", LATE_CALLS),
    ):
        worst = 100 * max(map(attrgetter(field), figures.values()))
        yield Row(f"{work}, in the worst run", "%", worst, "the limit", limit, at_most(1))


def _rows(storage: Storage, figures: Mapping[Run, Figures]) -> Iterator[Row]:
    """Each row has the peer with the settings that did best in that row."""
    allowance = TOLERANCE if storage is SLOW_LINK else 1

    def rivals(per_s: float) -> dict[Contender, Figures]:
        runs = (run for run in figures if run.storage is storage and run.per_s == per_s)
        return {run.contender: figures[run] for run in runs if isinstance(run.contender, Peer)}

    for label, unit, field, per_s in (
        ("throughput", "tokens/s", "tokens_per_s", PEAK),
        ("median first token", "s", "median_s", STEADY),
        ("99th percentile", "s", "p99_s", STEADY),
    ):
        value, is_rate = attrgetter(field), per_s == PEAK
        ours, plain = figures[Run(Ours(), storage, per_s)], figures[Run(NoCache(), None, per_s)]
        peer, best = (max if is_rate else min)(rivals(per_s).items(), key=lambda p: value(p[1]))
        work = _noting_cut_off(f"{storage.name}, {label}", ours)
        for name, other, slack in ((peer, best, 1), (NoCache(), plain, allowance)):
            target = at_least(round(1 / slack, 3)) if is_rate else at_most(slack)
            baseline = _noting_cut_off(str(name), other)
            yield Row(work, unit, value(ours), baseline, value(other), target)

    our_hits = 100 * figures[Run(Ours(), storage, STEADY)].hit_ratio
    peer, best = max(rivals(STEADY).items(), key=lambda pair: pair[1].hit_ratio)
    for name, other in ((peer, best), (NoCache(), figures[Run(NoCache(), None, STEADY)])):
        if other.hit_ratio:
            work = f"{storage.name}, hit ratio"
            yield Row(work, "%", our_hits, str(name), 100 * other.hit_ratio, None)


def _noting_cut_off(name: str, figures: Figures) -> str:
    return f"{name}, cut off" if figures.was_cut_off else name
