"""The `memory` and `pinning` topics: the memory tier's size, and how much of it can be pinned.

Here pinned memory is CUDA's page-locked host memory, which a device copies to at full speed.
"""

from __future__ import annotations

import resource
from collections.abc import Iterator

from ucm_adapt.errors import UcmError
from ucm_adapt.sizes import GIB
from ucm_adapt.store import StoreConfig, host_memory
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.devices.inventory import Accelerator
from ucm_adapt.tools.doctor.findings import Finding, Topic
from ucm_adapt.tools.output.units import counted, size_text

# The most that is pinned as a test. It is above the 2 GB at which some Linux kernels refuse a pin,
# yet small enough to do no harm beside a running server.
_MAX_PINNED_BYTES = 3 * GIB
_TIMEOUT_S = 120
_PIN = f"{__package__}.in_child:pin"


def diagnose_limits(config: StoreConfig, workers: int) -> Iterator[Finding]:
    """Compares the memory tier with the memory limit, and reports `ulimit -l`."""
    limit = host_memory.memory_limit()
    tier = host_memory.cache_bytes(config, workers) if config.has_memory_tier else 0
    text = f"the limit is {size_text(limit)}"
    if tier:
        text += f"; with {counted(workers, 'worker')}, a memory tier gets {size_text(tier)}"
    figures = {"limit_bytes": limit, "tier_bytes": tier, "workers": workers}
    if config.has_memory_tier and tier < int((config.cache_buffer_capacity_gb or 0) * GIB):
        fix = "lower cache_buffer_capacity_gb to that, or raise the limit"
        yield Topic("memory").warning(f"{text}, which is less than is set", fix, **figures)
    else:
        yield Topic("memory").ok(text, **figures)

    soft_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    memlock = None if soft_limit == resource.RLIM_INFINITY else soft_limit
    text = f"ulimit -l is {'unlimited' if memlock is None else size_text(memlock)}"
    # NVIDIA's driver ignores this limit when it pins memory, but RDMA is bound by it.
    if memlock is not None and config.uses_mooncake and config.protocol == "rdma":
        fix = "run `ulimit -l unlimited`, or give the container `--ulimit memlock=-1`"
        yield Topic("pinning").warning(f"{text}, which RDMA may exceed", fix, memlock_bytes=memlock)
    else:
        yield Topic("pinning").ok(text, memlock_bytes=memlock)


def diagnose_device(accelerator: Accelerator, config: StoreConfig, workers: int) -> Finding:
    """Sets up a memory tier for the device in a child process, and reports what was pinned."""
    topic = Topic("pinning", accelerator.device)
    tier = (
        host_memory.cache_bytes(config, workers)
        if config.has_memory_tier
        else config.io_buffer_mb << 20
    )
    arguments = (accelerator.device, config, min(tier, _MAX_PINNED_BYTES))
    try:
        ((pinned, pageable),) = child.results(_PIN, *arguments, timeout_s=_TIMEOUT_S)
    except UcmError as error:
        fix = "use a copy path that works, or else lower cache_buffer_capacity_gb"
        return topic.problem(f"cannot set up a memory tier: {error}", fix)
    return assess(topic, pinned, pageable)


def assess(topic: Topic, pinned: int, pageable: int) -> Finding:
    """Warns if some bytes of the memory tier stayed pageable."""
    if not pinned + pageable:
        return topic.ok("this copy path needs no pinned tier", pinned_bytes=0, pageable_bytes=0)
    text = f"{size_text(pinned)} of a memory tier of {size_text(pinned + pageable)} was pinned"
    if not pageable:
        return topic.ok(text, pinned_bytes=pinned, pageable_bytes=0)
    fix = (
        "lower cache_buffer_capacity_gb, raise `ulimit -l`, or update Linux if it is 6.11 to 6.13, "
        "which cap a pin; WSL2 caps them too"
    )
    text += ", and copies of the rest are slower"
    return topic.warning(text, fix, pinned_bytes=pinned, pageable_bytes=pageable)
