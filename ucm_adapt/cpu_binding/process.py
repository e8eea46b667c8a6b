"""Carries a plan out on this process's threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from ucm_adapt.cpu_binding import cpu_list
from ucm_adapt.cpu_binding.cpu_list import Cpus
from ucm_adapt.cpu_binding.plan import CannotBind, Plan
from ucm_adapt.cpu_binding.topology import Topology
from ucm_adapt.log import logger
from ucm_adapt.store import placement

_before: Cpus | None = None  # the CPUs that the process had, while it is bound


def bind(planner: Callable[[Topology], Plan]) -> Plan | None:
    """Follow the planner's plan for the CPUs that we may use, or log why there is none."""
    global _before
    # Or each engine that a process starts would halve the cores of the one before.
    unbind()
    allowed = frozenset(os.sched_getaffinity(0))  # the kernel keeps it within the cpuset
    try:
        plan = planner(Topology.read(allowed))
    except CannotBind as reason:
        logger.warning("threads are not bound to cores: %s", reason)
        return None

    _before = allowed
    _move_threads(allowed, lambda cpus: cpus & plan.engine or plan.engine)
    placement.place_threads(plan.store)
    buffers = "" if plan.node is None else f", store buffers on node {plan.node}"
    try:
        placement.place_buffers(plan.node)
    except OSError as error:
        buffers = ""
        logger.warning(
            "store buffers are not placed on node %d (%s); a container needs SYS_NICE, "
            "and the node in its cpuset",
            *(plan.node, error),
        )
    logger.info(
        "engine threads on CPUs %s, store threads on CPUs %s%s",
        *(cpu_list.show(plan.engine), cpu_list.show(plan.store), buffers),
    )
    return plan


def unbind() -> None:
    """Give the threads that `bind` moved all the process's CPUs again."""
    global _before
    allowed, _before = _before, None
    if allowed is not None:
        placement.place_threads(())
        placement.place_buffers(None)
        _move_threads(allowed, lambda _: allowed)


def _move_threads(source: Cpus, target: Callable[[Cpus], Cpus]) -> None:
    """A thread that has none of `source` was put elsewhere on purpose, and stays there."""
    seen: set[int] = set()
    # A thread that has yet to be moved can start another meanwhile.
    while threads := set(map(int, os.listdir("/proc/self/task"))) - seen:
        seen |= threads
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):  # it has ended
                if cpus := source & os.sched_getaffinity(thread):
                    os.sched_setaffinity(thread, target(cpus))
