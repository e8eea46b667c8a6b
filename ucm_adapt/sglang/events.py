"""What the patches tell the backend, and ask of it.

A patch wraps a function of SGLang's scheduler or radix tree, and has no reference to the backend.
So a backend registers here while it is open. With no backend registered, as in a server that uses
another one, every function here leaves SGLang's behaviour as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

if TYPE_CHECKING:
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import (
        DecodeKVCacheOffloadManager,
    )
    from sglang.srt.managers.cache_controller import PrefetchOperation, StorageOperation
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch

    from ucm_adapt.sglang.runtime.operations import Plans
    from ucm_adapt.sglang.runtime.trees import PathNode
    from ucm_adapt.sglang.scheduler.admission import Admission
    from ucm_adapt.sglang.scheduler.backups import Backups
    from ucm_adapt.sglang.scheduler.bypass_guard import BypassGuard
    from ucm_adapt.sglang.scheduler.offloads import Offloads
    from ucm_adapt.sglang.scheduler.prefetches import Prefetches
    from ucm_adapt.sglang.storage.chunking import Seed


class Backend(Protocol):
    """The parts of a backend that receive the events."""

    admission: Admission
    bypass_guard: BypassGuard
    plans: Plans
    prefetches: Prefetches
    backups: Backups
    offloads: Offloads


_backends: WeakSet[Backend] = WeakSet()


def backend_opened(backend: Backend) -> None:
    _backends.add(backend)


def backend_closed(backend: Backend) -> None:
    _backends.discard(backend)


def has_backend() -> bool:
    """Whether SGLang uses our backend in this process at the moment."""
    return bool(_backends)


def request_arrived(request: Req, enqueue: Callable[[], None]) -> None:
    """The scheduler is about to queue `request`. This calls `enqueue` once, to let it do so."""
    if (backend := _backend()) is None:
        enqueue()
    else:
        backend.admission.admit(request, enqueue)


def may_load(request: Req) -> bool:
    """Whether the scheduler may fetch pages of `request` from storage."""
    return all(backend.admission.may_load(request) for backend in _backends)


def prefetching(request: Req) -> AbstractContextManager[None]:
    """The span in which the scheduler may queue a prefetch for `request`."""
    backend = _backend()
    return nullcontext() if backend is None else backend.prefetches.planning(request)


def operation_created(operation: StorageOperation) -> None:
    """SGLang has created a prefetch or a backup, and is about to queue it."""
    for backend in _backends:
        backend.plans.operation_created(operation)


def loading(operation: PrefetchOperation) -> AbstractContextManager[None]:
    """The span in which a storage thread loads a prefetch's pages."""
    backend = _backend()
    return nullcontext() if backend is None else backend.prefetches.loading(operation)


def prefill_starts(batch: ScheduleBatch) -> None:
    """The scheduler has prepared a prefill step for each request of `batch`."""
    for backend in _backends:
        backend.admission.log_hits(batch)
        backend.backups.prefill_starts(batch, backend.admission.may_save)


def backup_requested(
    tree: Any, seed: Seed, read_path: Callable[[], list[PathNode]], enqueue: Callable[[], None]
) -> None:
    """`tree` is about to back up the last node of a path. `enqueue` lets it do so."""
    if (backend := _backend()) is None:
        enqueue()
    else:
        backend.backups.queue(tree, seed, read_path, enqueue)


def may_offload(manager: DecodeKVCacheOffloadManager, request: Req) -> bool:
    """Whether a decode server may now copy the answer of `request` to its host pool."""
    return all(backend.offloads.prepare(manager, request) for backend in _backends)


def saving_offload(request: Req) -> AbstractContextManager[None]:
    """The span in which a decode server queues the backup of that copy."""
    backend = _backend()
    return nullcontext() if backend is None else backend.offloads.planning(request)


def weights_will_change() -> None:
    """SGLang is about to overwrite the model's weights."""
    for backend in _backends:
        backend.bypass_guard.weights_changed()


def weights_resumed() -> None:
    """SGLang has mapped the weights' memory again, which may or may not hold what it held."""
    for backend in _backends:
        backend.bypass_guard.recheck_weights()


def _backend() -> Backend | None:
    """A process has one scheduler, and so at most one open backend."""
    return next(iter(_backends), None)
