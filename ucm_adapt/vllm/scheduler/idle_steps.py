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
# The interval between steps doubles, up to a limit. A worker spins on a core for a second after
# each step, so the low limit applies only while the workers may have news of their own.
_FIRST_INTERVAL_S = 1.0
_MAX_INTERVAL_WITH_NEWS_S = 4.0
_MAX_INTERVAL_S = 60.0


class IdleSteps:
    """Asks for a step when the health of the scheduler's store changes, and then ever more rarely.

    The later steps bring the workers' own view, and what their stores have done meanwhile. Our
    thread only raises a flag and wakes the engine's loop, and no step waits for storage.
    """

    def __init__(self, config: VllmConfig, settings: Settings, store: Store | None) -> None:
        from vllm.v1.engine.core import EngineCoreProc

        # None for an engine in its caller's process, which has no loop to wake.
        self._core: EngineCoreProc | None = enclosing(EngineCoreProc)
        self._store = store
        parallel = config.parallel_config
        has_other_hosts = parallel.nnodes > 1 or parallel.distributed_executor_backend == "ray"
        has_expiry = settings.store.has_memory_tier and settings.store.max_age_hours > 0
        self._always_expects_news = has_other_hosts or has_expiry
        self._tally = Metrics()
        self._is_asked = False
        self._interval = _FIRST_INTERVAL_S
        self._last_step = 0.0
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, tally: Metrics) -> None:
        """`tally` is where the ranks' figures gather."""
        self._tally = tally
        if self._core is not None:
            self._thread = threading.Thread(
                target=self._run, args=(self._core,), name="ucm-idle", daemon=True
            )
            self._thread.start()

    @property
    def wants_step(self) -> bool:
        return self._is_asked and self._core is not None and not self._core.is_sleeping()

    def send_stats_if_paused(self) -> None:
        """Send them in place of a step. For the engine's thread, whenever it looks for work.

        A paused engine has to look idle, and a sleeping one's workers have no memory to step in.
        """
        if self._is_asked and self._core is not None and self._core.is_sleeping():
            self.note_step()
            _send_stats(self._core)

    def note_step(self) -> None:
        expects_news = self._always_expects_news or self._tally.level(catalogue.STATE)
        longest = _MAX_INTERVAL_WITH_NEWS_S if expects_news else _MAX_INTERVAL_S
        self._interval = min(2 * self._interval, longest) if self._is_asked else _FIRST_INTERVAL_S
        self._last_step, self._is_asked = time.monotonic(), False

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
            if not self._is_asked and time.monotonic() >= self._last_step + self._interval:
                self._is_asked = True
                core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _health(self) -> list[int]:
        if self._store is None:
            return []
        state = self._store.health().state
        return [state, *(stage.stalled for stage in self._store.stats().values())]


def _send_stats(core: EngineCoreProc) -> None:
    """The scheduler's own figures, without a step."""
    from vllm.v1.engine import EngineCoreOutputs

    scheduler: Scheduler = core.scheduler
    figures = scheduler.connector.get_kv_connector_stats()
    if figures is not None and (stats := scheduler.make_stats(kv_connector_stats=figures)):
        core.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))
