"""What the patches tell the backend, and ask of it.

A patch wraps a function of SGLang's scheduler or radix tree, and has no reference to the backend.
So a backend registers here while it is open. With no backend registered, as in a server that uses
another one, every function here leaves SGLang's behaviour as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req

    from ucm_adapt.sglang.scheduler.admission import Admission
    from ucm_adapt.sglang.scheduler.bypass_guard import BypassGuard
    from ucm_adapt.sglang.scheduler.prefix_repair import PrefixRepair


class Backend(Protocol):
    """The parts of a backend that receive the events."""

    admission: Admission
    bypass_guard: BypassGuard
    prefix_repair: PrefixRepair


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
    backend = next(iter(_backends), None)
    if backend is None:
        enqueue()
    else:
        backend.admission.admit(request, enqueue)


def may_load(request: Req) -> bool:
    """Whether the scheduler may fetch pages of `request` from storage."""
    return all(backend.admission.may_load(request) for backend in _backends)


def save_queued(tree: Any, ancestors: Callable[[], Iterable[Any]]) -> None:
    """`tree` has queued a node's save. `ancestors` lists the nodes before it, nearest first."""
    for backend in _backends:
        backend.prefix_repair.queue_repairs(tree, ancestors())


def weights_will_change() -> None:
    """SGLang is about to overwrite the model's weights."""
    for backend in _backends:
        backend.bypass_guard.weights_changed()


def weights_resumed() -> None:
    """SGLang has mapped the weights' memory again, which may or may not hold what it held."""
    for backend in _backends:
        backend.bypass_guard.recheck_weights()
