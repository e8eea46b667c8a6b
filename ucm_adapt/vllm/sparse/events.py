"""The events that patches/sparse_hooks.py reports, and who in this process receives them.

A patch has no reference to the connector, so the workers and the block pools that run with sparse
attention register here. Without `ucm_sparse_config` nothing registers, and every event is a no-op.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from ucm_adapt.vllm.sparse.messages import ScheduledRequest

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.output import SchedulerOutput


class StepListener(Protocol):
    """The methods of `SparseWorker` that the events call, in the order of a step."""

    def update_requests(
        self, step: SchedulerOutput, requests: Mapping[str, ScheduledRequest]
    ) -> None: ...

    def begin_step(self, order: Sequence[str]) -> None: ...

    def finish_step(self) -> None: ...


# The references are weak, so that an engine that is dropped without a shutdown can be freed.
_workers: weakref.WeakSet[StepListener] = weakref.WeakSet()
_block_pools: weakref.WeakSet[BlockPool] = weakref.WeakSet()


def add_worker(worker: StepListener) -> None:
    _workers.add(worker)


def remove_worker(worker: StepListener) -> None:
    _workers.discard(worker)


def has_workers() -> bool:
    return bool(_workers)


def add_block_pool(pool: BlockPool) -> None:
    _block_pools.add(pool)


def caches_prompts_only(pool: BlockPool) -> bool:
    """Whether the pool's engine decodes sparsely, so that decoded blocks must not be cached."""
    return pool in _block_pools


def before_step(step: SchedulerOutput, requests: Mapping[str, ScheduledRequest]) -> None:
    """The worker has received a step, and has not yet passed it to the model runner."""
    for worker in _workers:
        worker.update_requests(step, requests)


def on_batch_ordered(request_ids: Sequence[str]) -> None:
    """The model runner has fixed the order of the batch's rows."""
    for worker in _workers:
        worker.begin_step(request_ids)


def after_step() -> None:
    """The model runner has launched the step's forward pass."""
    for worker in _workers:
        worker.finish_step()
