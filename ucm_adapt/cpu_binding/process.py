"""Applies a plan to this process's threads and to the store's buffers."""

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

# The CPUs that the process had before `bind`, or None while it is not bound.
_original_cpus: Cpus | None = None


def bind(planner: Callable[[Topology], Plan]) -> Plan | None:
    """Binds the process by the plan that `planner` makes, or logs why not and returns None."""
    global _original_cpus
    # Without this, a second engine in the process would plan with only the first one's engine CPUs.
    unbind()
    allowed = frozenset(os.sched_getaffinity(0))  # The kernel keeps this within the cpuset.
    try:
        plan = planner(Topology.read(allowed))
    except CannotBind as reason:
        logger.warning("threads are not bound to cores: %s", reason)
        return None

    _original_cpus = allowed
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
    """Gives the threads that `bind` moved all the process's original CPUs again."""
    global _original_cpus
    allowed, _original_cpus = _original_cpus, None
    if allowed is not None:
        placement.place_threads(())
        placement.place_buffers(None)
        _move_threads(allowed, lambda _: allowed)


def _move_threads(source: Cpus, target: Callable[[Cpus], Cpus]) -> None:
    """Sets each thread's affinity to `target(cpus)`, where `cpus` are its current CPUs in `source`.

    A thread with no CPU in `source` was put elsewhere on purpose, and stays there.
    """
    seen: set[int] = set()
    # The listing is repeated, because a thread that has yet to be moved can start another.
    while threads := set(map(int, os.listdir("/proc/self/task"))) - seen:
        seen |= threads
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):  # The thread has ended.
                if cpus := source & os.sched_getaffinity(thread):
                    os.sched_setaffinity(thread, target(cpus))
