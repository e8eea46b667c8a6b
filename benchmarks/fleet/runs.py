"""One run of the benchmark: a contender serves a slice of the trace from a warm store."""

from __future__ import annotations

import shutil
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.fleet import storage
from benchmarks.fleet.contenders import Contender, Peer
from benchmarks.fleet.hardware import INSTANT_GPU, Storage
from benchmarks.fleet.requests import Answer, Arrival
from benchmarks.fleet.simulator import Simulator, in_memory
from benchmarks.fleet.trace import Slice

# The requests that arrive in a second. The first token is timed at a rate that the GPU can keep up
# with, even without a cache. The throughput is measured at the trace's own rate, which it cannot.
STEADY, PEAK = 1.0, 3.4
# A run is cut off after this long for each of its requests, and this long besides.
_LIMIT_PER_REQUEST_S, _GRACE_S = 1, 20


class Run(NamedTuple):
    """`per_s` requests arrive each second. Only a run at `PEAK` waits for the last answer's end."""

    contender: Contender
    storage: Storage | None
    per_s: float

    def __str__(self) -> str:
        where = f"{self.storage.name}, " if self.storage else ""
        return f"{where}{self.per_s:g} a second, {self.contender}"


class Figures(NamedTuple):
    """A run's results. If it was cut off, a request that still waited counts its wait so far."""

    tokens_per_s: float
    mean_s: float
    median_s: float
    p99_s: float
    # The share of the started requests' prompts that was not computed.
    hit_ratio: float
    was_cut_off: bool
    # The share of the run for which the GPU stood still because the next step came late.
    late_share: float
    # The share by which the file calls took longer than the model says.
    storage_lateness: float = 0


class Runner:
    """Serves slices of one trace, each from its own copy of the same warm store."""

    def __init__(self, simulator: Simulator, whole: Slice, stores: Path, at_once: int) -> None:
        self._simulator, self._whole = simulator, whole
        self._stores, self._at_once = stores, at_once

    def measure(self, runs: Sequence[Run], requests: int) -> dict[Run, Figures]:
        """Serves the first `requests` of the slice in each run."""
        writers = {self._store_of(run.contender): _writer(run.contender) for run in runs}
        missing = [(each, path, self._whole) for path, each in writers.items() if not path.exists()]
        self._simulator.map(_fill, missing, self._at_once)
        cases = [(run, self._store_of(run.contender), self._whole.head(requests)) for run in runs]
        return dict(zip(runs, self._simulator.map(_serve, cases, self._at_once), strict=True))

    def _store_of(self, contender: Contender) -> Path:
        return self._stores / str(_writer(contender))


def _writer(contender: Contender) -> Contender:
    """Returns a contender that writes the same files, and drops none of them."""
    return Peer(contender.chunk_tokens) if isinstance(contender, Peer) else contender


def _fill(case: tuple[Contender, Path, Slice]) -> None:
    from benchmarks.fleet.server import serving

    contender, directory, served = case
    directory.mkdir()
    with serving(contender, directory, None, INSTANT_GPU) as server:
        for record in served.earlier:
            server.serve([record.arrival(0)])
            server.settle()


def _serve(case: tuple[Run, Path, Slice]) -> Figures:
    from benchmarks.fleet.server import serving

    run, warm_store, served = case
    arrivals = served.arrivals(run.per_s)
    limit_s = max(_LIMIT_PER_REQUEST_S * len(arrivals), arrivals[-1].at_s) + _GRACE_S
    with in_memory() as directory:
        shutil.copytree(warm_store, directory, dirs_exist_ok=True)
        with serving(run.contender, directory, run.storage) as server:
            cpu_s = time.process_time()
            answers = server.serve(arrivals, limit_s, to_the_end=run.per_s == PEAK)
            cpu_s, traffic = time.process_time() - cpu_s, storage.traffic()
            lateness = storage.lateness() if run.storage else 0
    figures = summarise(arrivals, answers, server.served_s, server.gpu_starved_s)
    figures = figures._replace(storage_lateness=lateness)
    moved = (
        f"; read {traffic.read_bytes / 1e9:.0f} GB and wrote {traffic.written_bytes / 1e9:.0f} GB "
        f"in {traffic.operations:,} calls, {lateness:.1%} late"
    )
    print(
        f"{run}: {figures.tokens_per_s:,.0f} tokens/s; first token {figures.mean_s:.3f} s mean, "
        f"{figures.median_s:.3f} median, {figures.p99_s:.2f} p99; hits {figures.hit_ratio:.1%}"
        f"{moved if run.storage else ''}; CPU {cpu_s:.0f} s, steps {figures.late_share:.1%} late"
        f"{'; cut off' if figures.was_cut_off else ''}",
        file=sys.stderr,
        flush=True,
    )
    return figures


def summarise(
    arrivals: Sequence[Arrival], answers: Sequence[Answer], seconds: float, starved_s: float
) -> Figures:
    """`seconds` is the length of the run."""
    pairs = list(zip(arrivals, answers, strict=True))
    waits = [seconds - r.at_s if a.first_token_s is None else a.first_token_s for r, a in pairs]
    started = [(len(r.prompt), a) for r, a in pairs if a.first_token_s is not None]
    prompt_tokens = sum(tokens for tokens, _ in started)
    return Figures(
        tokens_per_s=(prompt_tokens + sum(answer.new_tokens for answer in answers)) / seconds,
        mean_s=statistics.mean(waits),
        median_s=statistics.median(waits),
        p99_s=statistics.quantiles(waits, n=100, method="inclusive")[-1],
        hit_ratio=sum(answer.cached_tokens for _, answer in started) / max(prompt_tokens, 1),
        was_cut_off=len(started) < len(answers),
        late_share=starved_s / seconds,
    )
