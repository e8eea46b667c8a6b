"""The events that our patches pass on to the connectors in this process.

vLLM's connector API does not report some things that a connector has to know, such as new weights
or a reset of the prefix cache. A patch sees them happen, but has no reference to the connector. So
each connector registers its scheduler side or its worker side here, and a patch calls the function
that is named after the event. With no connector registered, each function does nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

_Result = TypeVar("_Result")

Reset = Callable[[], bool]
"""Runs one of vLLM's `reset_prefix_cache` methods, and returns whether the cache was reset."""


class SchedulerListener(Protocol):
    """What a scheduler side does about the events. `SchedulerSide` documents each method."""

    def serves(self, engine: object) -> bool: ...
    def on_weights_may_have_changed(self) -> None: ...
    def reset_despite_saves(self, reset: Reset) -> bool: ...
    def reset_despite_loads(self, reset: Reset) -> bool: ...
    def on_engine_caches_emptied(self) -> None: ...
    def on_step_output(
        self, scheduled: Mapping[str, int], invalid_blocks: set[int], restart: Callable[[str], None]
    ) -> None: ...


class WorkerListener(Protocol):
    """What a worker side does about the events. `WorkerSide` documents each method."""

    def on_weights_replaced(self) -> None: ...
    def on_lora_loaded(self, lora_id: int, digest: bytes) -> None: ...
    def before_sleep(self) -> None: ...
    def wait_for_layer(self, layer: str) -> None: ...
    def layer_is_done(self) -> None: ...


# A side is added at its handshake, and removed when its connector shuts down. The references are
# weak because an in-process `LLM` can be dropped without a shutdown.
_schedulers: weakref.WeakSet[SchedulerListener] = weakref.WeakSet()
_workers: weakref.WeakSet[WorkerListener] = weakref.WeakSet()


# Events in the scheduler's process.


def add_scheduler(side: SchedulerListener) -> None:
    _schedulers.add(side)


def remove_scheduler(side: SchedulerListener) -> None:
    _schedulers.discard(side)


def has_scheduler() -> bool:
    return bool(_schedulers)


def schedulers_of(engine: object) -> list[SchedulerListener]:
    """The sides that serve `engine`, which is vLLM's `Scheduler` or its `KVCacheManager`.

    A process can hold several engines, and a `MultiConnector` can hold several of our connectors.
    """
    return [side for side in _schedulers if side.serves(engine)]


def weights_may_have_changed() -> None:
    """The workers are about to run a call that we cannot see into."""
    for side in _schedulers:
        side.on_weights_may_have_changed()


def reset_block_pool(cache_manager: object, reset: Reset) -> bool:
    """Runs `KVCacheManager.reset_prefix_cache` in a way that pending saves do not make it fail."""
    for side in schedulers_of(cache_manager):
        reset = functools.partial(side.reset_despite_saves, reset)
    return reset()


def reset_scheduler(
    scheduler: object, reset: Reset, *, preempts: bool, drops_offloaded: bool
) -> bool:
    """Runs `Scheduler.reset_prefix_cache` in a way that pending loads do not make it fail.

    `preempts` says that the reset preempts every request, and `drops_offloaded` that it also drops
    the blocks that vLLM has offloaded to host memory.
    """
    sides = schedulers_of(scheduler)
    if preempts:
        for side in sides:
            reset = functools.partial(side.reset_despite_loads, reset)
    was_reset = reset()
    if was_reset and drops_offloaded:
        for side in sides:
            side.on_engine_caches_emptied()
    return was_reset


def restart_failed_passes(
    scheduler: object,
    scheduled: Mapping[str, int],
    invalid_blocks: set[int],
    restart: Callable[[str], None],
) -> None:
    """A step's output has come back. Calls `restart` for each request whose layerwise load failed.

    The blocks of those loads are taken out of `invalid_blocks`, so that vLLM does not also act.
    """
    for side in schedulers_of(scheduler):
        side.on_step_output(scheduled, invalid_blocks, restart)


# Events in a worker's process.


def add_worker(side: WorkerListener) -> None:
    _workers.add(side)


def remove_worker(side: WorkerListener) -> None:
    _workers.discard(side)


def has_worker() -> bool:
    return bool(_workers)


def weights_replaced() -> None:
    """The worker is about to load new weights into its model."""
    for side in _workers:
        side.on_weights_replaced()


def lora_loaded(lora_id: int, digest: bytes) -> None:
    """The worker has read a LoRA adapter, whose weights have this digest."""
    for side in _workers:
        side.on_lora_loaded(lora_id, digest)


def going_to_sleep() -> None:
    """The worker is about to unmap its KV cache."""
    for side in _workers:
        side.before_sleep()


def run_layer(layer: str, forward: Callable[[], _Result]) -> _Result:
    """Runs a Mamba-family layer once a layerwise load has brought its state.

    vLLM calls `wait_for_layer_load` only for attention layers. We do not call that hook for the
    other layers, since another connector may count on hearing of attention layers alone.
    """
    sides = list(_workers)
    for side in sides:
        side.wait_for_layer(layer)
    result = forward()
    for side in sides:
        side.layer_is_done()
    return result
