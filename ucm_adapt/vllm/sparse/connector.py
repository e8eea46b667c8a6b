"""What the connector calls. Without `ucm_sparse_config`, none of it does anything."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.vllm.sparse import support
from ucm_adapt.vllm.sparse.scheduler import SparseScheduler, Turn
from ucm_adapt.vllm.sparse.worker import SparseWorker

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler


class SparseSide:
    """Either half joins at the handshake, which vLLM repeats after a sleep."""

    def __init__(self, config: VllmConfig, settings: SparseConfig | None) -> None:
        if settings:
            support.require_supported_launch(config)
        self._config, self._settings = config, settings
        self._scheduler: SparseScheduler | None = None
        self._worker: SparseWorker | None = None

    def join_scheduler(self, engine: Scheduler) -> None:
        if self._settings:
            self._scheduler = SparseScheduler(engine)

    def join_worker(self) -> None:
        if self._settings and self._worker is None:
            self._worker = SparseWorker(self._config, self._settings)

    def turns(self, step: SchedulerOutput) -> dict[str, Turn]:
        return self._scheduler.turns(step) if self._scheduler else {}

    def close(self) -> None:
        if self._worker:
            self._worker.close()
