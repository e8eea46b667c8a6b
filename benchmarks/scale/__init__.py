"""Measures time and peak memory as the store, a prompt and the queue grow tenfold."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.planning import BLOCK_TOKENS
from benchmarks.results import Row, at_most
from benchmarks.scale import cases
from benchmarks.scale.cases import Cost
from ucm_adapt.cli.arguments import count
from ucm_adapt.tools.bench.workload import BenchError

GROWTH = 10
SPARE_MB = 256
# Start-up must not depend on the size of the store. Scanning it would take ten times as long, and a
# factor of 2 leaves room for a few milliseconds of noise.
START_UP_GROWTH = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Each size is also run at a tenth."
    parser.add_argument("--stored-chunks", type=count, default=1_000_000)
    parser.add_argument("--prompt-tokens", type=count, default=128_000)
    parser.add_argument("--queued-requests", type=count, default=2_000)
    parser.add_argument("--rounds", type=count, default=3)


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if min(args.stored_chunks, args.prompt_tokens // BLOCK_TOKENS, args.queued_requests) < GROWTH:
        raise BenchError("a tenth of each size has to be at least one chunk, block or request")
    for work, case, size in (
        (f"A prompt of {args.prompt_tokens:,} tokens", cases.long_prompt, args.prompt_tokens),
        (f"{args.queued_requests:,} queued requests", cases.long_queue, args.queued_requests),
    ):
        runs = [partial(case, scratch, n) for n in (size // GROWTH, size)]
        yield from _compare(work, runs, args.rounds, GROWTH)

    print(f"Storing {args.stored_chunks:,} chunks", file=sys.stderr)
    roots = [cases.fill(scratch, n) for n in (args.stored_chunks // GROWTH, args.stored_chunks)]
    for label, limited in (("", False), (" and a capacity", True)):
        work = f"Start-up with {args.stored_chunks:,} chunks{label}"
        runs = [partial(cases.start_up, root, limited) for root in roots]
        yield from _compare(work, runs, args.rounds, START_UP_GROWTH)


def _compare(
    work: str, runs: list[partial[Cost]], rounds: int, time_growth: float
) -> Iterator[Row]:
    """Yields the rows that compare two runs: one at a tenth of the size, and one at full size."""
    print(work, file=sys.stderr)
    samples = [[_in_new_process(run) for run in runs] for _ in range(rounds)]
    small, large = (
        Cost(*map(median, zip(*costs, strict=True))) for costs in zip(*samples, strict=True)
    )
    tenth = "a tenth of it"
    yield Row(f"{work}: time", "ms", large.ms, tenth, small.ms, at_most(time_growth))
    yield Row(f"{work}: added memory", "MB", large.added_mb, tenth, small.added_mb, at_most(GROWTH))
    allowed = cases.TIER_BYTES / 1e6 + SPARE_MB
    baseline = f"the tier and {SPARE_MB} MB"
    yield Row(f"{work}: peak memory", "MB", large.peak_mb, baseline, allowed, at_most(1))


def _in_new_process(run: Callable[[], Cost]) -> Cost:
    """Runs a case in a new process, because the kernel keeps one peak of memory per process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run).result()
