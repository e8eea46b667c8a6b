"""Has an idle engine take an empty step now and then, since only a step carries metrics."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.config import Settings
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.store import Store

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCoreProc

_HEALTH_POLL_S = 0.25
# The interval between idle steps doubles from 1 s to a limit. A worker spins on a core for a second
# after each step, so the low limit applies only while the workers' metrics can change unseen by the
# scheduler: while storage is unhealthy, on other hosts, or when blocks can expire.
_FIRST_INTERVAL_S = 1.0
_LOW_MAX_INTERVAL_S = 4.0
_MAX_INTERVAL_S = 60.0


class IdleSteps:
    """Asks for a step when the health of the scheduler's store changes, and then ever more rarely.

    The later steps bring the workers' own health, and what their stores have done meanwhile. Our
    thread only sets a flag and wakes the engine's loop, so no step waits for storage.
    """

    def __init__(self, config: VllmConfig, settings: Settings, store: Store | None) -> None:
        from vllm.v1.engine.core import EngineCoreProc

        # This is None for an engine in its caller's process, which has no loop to wake.
        self._core: EngineCoreProc | None = enclosing(EngineCoreProc)
        self._store = store
        parallel = config.parallel_config
        has_other_hosts = parallel.nnodes > 1 or parallel.distributed_executor_backend == "ray"
        has_expiry = settings.store.has_memory_tier and settings.store.max_age_hours > 0
        self._workers_can_change = has_other_hosts or has_expiry
        self._metrics = Metrics()
        self._step_is_due = False
        self._interval = _FIRST_INTERVAL_S
        self._last_step = 0.0
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, metrics: Metrics) -> None:
        """Starts the thread. `metrics` has every rank's gauges, which show their health."""
        self._metrics = metrics
        if self._core is not None:
            self._thread = threading.Thread(
                target=self._run, args=(self._core,), name="ucm-idle", daemon=True
            )
            self._thread.start()

    @property
    def wants_step(self) -> bool:
        return self._step_is_due and self._core is not None and not self._core.is_sleeping()

    def send_stats_if_paused(self) -> None:
        """Sends the metrics without a step. Call this on the engine's thread, when it seeks work.

        A paused engine has to look idle, and a sleeping one's workers have no memory to step in.
        """
        if self._step_is_due and self._core is not None and self._core.is_sleeping():
            self.on_step()
            _send_stats(self._core)

    def on_step(self) -> None:
        workers_can_change = self._workers_can_change or self._metrics.level(catalogue.STATE)
        longest = _LOW_MAX_INTERVAL_S if workers_can_change else _MAX_INTERVAL_S
        self._interval = (
            min(2 * self._interval, longest) if self._step_is_due else _FIRST_INTERVAL_S
        )
        self._last_step, self._step_is_due = time.monotonic(), False

    def close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()

    def _run(self, core: EngineCoreProc) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        known = None
        while not self._closing.wait(_HEALTH_POLL_S):
            if (health := self._health()) != known:
                known, self._interval, self._last_step = health, _FIRST_INTERVAL_S / 2, 0.0
            if not self._step_is_due and time.monotonic() >= self._last_step + self._interval:
                self._step_is_due = True
                core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _health(self) -> list[int]:
        if self._store is None:
            return []
        state = self._store.health().state
        return [state, *(stage.stalled for stage in self._store.stats().values())]


def _send_stats(core: EngineCoreProc) -> None:
    """Sends the scheduler's own stats to the API server, as the end of a step would."""
    from vllm.v1.engine import EngineCoreOutputs

    scheduler: Scheduler = core.scheduler
    ours = scheduler.connector.get_kv_connector_stats()
    if ours is not None and (stats := scheduler.make_stats(kv_connector_stats=ours)):
        core.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))
