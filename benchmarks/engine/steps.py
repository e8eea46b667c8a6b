"""Times the connector's hooks in each step of vLLM's real scheduler, while requests decode."""

from __future__ import annotations

import contextlib
import inspect
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import Row, at_most
from tests.cpu_engines.models import make_model
from tests.engines.support.harness import BLOCK, Engine
from tests.engines.support.oracle import prompt
from tests.engines.support.template import Template
from ucm_adapt.log import logger
from ucm_adapt.tools.bench.workload import BenchError
from ucm_adapt.vllm.connector import UCMConnector

BUDGET_US = 200

_BLOCKS = 10_000
_WARM_UP_STEPS = 2 * BLOCK


class Stopwatch:
    """Adds up the time spent in all of our hooks, on the scheduler side or the worker side."""

    def __init__(self, connector: UCMConnector) -> None:
        self._seconds = 0.0
        for name, member in vars(UCMConnector).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(connector, name, self._timed(getattr(connector, name)))

    def lap_us(self) -> float:
        """Returns the microseconds that were spent since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds * 1e6

    def _timed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = hook(*args, **kwargs)
            self._seconds += time.perf_counter() - started
            return result

        return timed


def measure(scratch: Path, running: int, steps: int) -> Iterator[Row]:
    print("Starting vLLM for its scheduler", file=sys.stderr)
    # Otherwise a line would be logged for each request that arrives, which is not timed.
    logger.setLevel("WARNING")
    store = scratch / "steps"
    store.mkdir()
    template = Template.boot(make_model(scratch / "tiny"), _BLOCKS, kv_cache_memory_bytes=256 << 20)
    engine = Engine(
        template,
        store,
        blocks=_BLOCKS,
        prefix_caching=True,
        chunk=running * 2 * BLOCK,
        changes={"scheduler_config.max_num_seqs": running},
    )
    with contextlib.closing(engine):
        scheduler, worker = map(Stopwatch, (engine.scheduler.connector, engine.ranks[0].connector))
        # The prompts differ in length, so that some request completes a block in every step.
        for number in range(running):
            engine.add(prompt(BLOCK + number % BLOCK, number), 2 * _WARM_UP_STEPS + steps)
        engine.await_lookups()
        laps = []
        for _ in range(_WARM_UP_STEPS + steps):
            engine.step()
            laps.append((scheduler.lap_us(), worker.lap_us()))
        if len(engine.scheduler.running) != running:
            raise BenchError(f"only {len(engine.scheduler.running)} of {running} requests ran")

    in_scheduler, in_worker = map(statistics.mean, zip(*laps[-steps:], strict=True))
    work = f"Our code in a step of {running} requests"
    yield Row(f"{work}, scheduler", "µs", in_scheduler, "the budget", BUDGET_US, at_most(1))
    typical = statistics.median(lap for lap, _ in laps[-steps:])
    yield Row(f"{work}, scheduler, median", "µs", typical, "the budget", BUDGET_US, None)
    yield Row(f"{work}, worker", "µs", in_worker, "the scheduler", in_scheduler, None)
