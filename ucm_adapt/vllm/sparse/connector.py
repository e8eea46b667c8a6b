"""The part of sparse attention that `UCMConnector` calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.vllm.sparse import support
from ucm_adapt.vllm.sparse.messages import ScheduledRequest
from ucm_adapt.vllm.sparse.scheduler import SparseScheduler
from ucm_adapt.vllm.sparse.worker import SparseWorker

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler


class SparseAttention:
    """One connector's sparse attention. Without `ucm_sparse_config`, every method is a no-op.

    The connector calls `start_scheduler` or `start_worker` at vLLM's handshake. vLLM repeats the
    handshake after a sleep, so both can be called more than once.
    """

    def __init__(self, config: VllmConfig, settings: SparseConfig | None) -> None:
        if settings:
            support.require_supported_launch(config)
        self._config, self._settings = config, settings
        self._scheduler: SparseScheduler | None = None
        self._worker: SparseWorker | None = None

    def start_scheduler(self, engine: Scheduler) -> None:
        if self._settings:
            self._scheduler = SparseScheduler(engine)

    def start_worker(self) -> None:
        if self._settings and self._worker is None:
            self._worker = SparseWorker(self._config, self._settings)

    def scheduled_requests(self, step: SchedulerOutput) -> dict[str, ScheduledRequest]:
        return self._scheduler.scheduled_requests(step) if self._scheduler else {}

    def close(self) -> None:
        if self._worker:
            self._worker.close()
