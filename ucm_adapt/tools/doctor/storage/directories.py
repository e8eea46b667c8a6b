"""Each directory of the store: its mount, latency, free space and speed."""

from __future__ import annotations

import os
import secrets
import shutil
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ucm_adapt.errors import ConfigError, UcmError
from ucm_adapt.sizes import GIB
from ucm_adapt.store import StoreConfig, mounts, names
from ucm_adapt.tools.bench.mount import measure
from ucm_adapt.tools.bench.workload import BenchError, Workload, seconds
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.findings import Finding, Topic
from ucm_adapt.tools.doctor.storage.mount_table import Mount, mount_of
from ucm_adapt.tools.output.units import size_text

PATIENCE_S = 20  # for each finding

_WORKLOAD = Workload(block_size=1 << 20, fragments=64, blocks=16)
_LOOKUPS = 5
_CHILDREN = 8  # each is a process, with the workload in its memory
# A lookup of a long prompt has about this many blocks to find within its deadline.
_PROMPT_BLOCKS = 256
_LITTLE_SPACE = GIB
_LONGEST_OPTION = 40  # an overlay lists every one of its layers
_DOES_NOT_LAST = {
    **dict.fromkeys(("tmpfs", "ramfs"), "its files take memory, and a reboot loses them"),
    "overlay": "its files are lost with the container",
}


def examine(config: StoreConfig) -> Iterator[Finding]:
    roots = config.storage_backends
    if config.cache_policy_directory and config.policy_state_root not in roots:
        yield from _examine_apart("require", str(config.policy_state_root), config)
    # Many at once, so that several mounts that hang cost one wait.
    with ThreadPoolExecutor(_CHILDREN) as pool:
        for findings in pool.map(lambda root: _examine_apart("examine_one", root, config), roots):
            yield from findings


def _examine_apart(function: str, root: str, config: StoreConfig) -> list[Finding]:
    topic, findings = Topic("directory", root), []
    try:
        for finding in child.results(f"{__name__}:{function}", root, config, patience=PATIENCE_S):
            findings.append(finding)
    except child.SilenceError as error:
        mount = mount_of(root)
        where = f" ({mount.kind} from {mount.source} on {mount.point})" if mount else ""
        text = f"{error}{where}, so a server would get no hits from it"
        findings.append(topic.problem(text, "restore the mount's server, or mount it again"))
    except UcmError as error:
        findings.append(topic.problem(str(error), "mend the mount, or name another directory"))
    return findings


def require(root: str, config: StoreConfig) -> Iterator[Finding]:
    """For a child process. Yields nothing if a start would accept the directory."""
    alone = StoreConfig([root], store_health=config.store_health, origin="a start would stop")
    try:
        mounts.require_directories(alone)
    except ConfigError as error:
        fix = "create or mount it, and let the server's user into it"
        yield Topic("directory", root).problem(str(error), fix)


def examine_one(root: str, config: StoreConfig) -> Iterator[Finding]:
    """For a child process."""
    topic = Topic("directory", root)
    if refusals := list(require(root, config)):
        yield from refusals
        return
    try:
        if mount := mount_of(os.path.realpath(root)):
            yield judge_mount(topic, mount)
        latency = statistics.median(_lookup_seconds(root) for _ in range(_LOOKUPS))
        yield (lookups := judge_latency(topic, latency, config))
        usage = shutil.disk_usage(root)
        yield judge_space(topic, usage.free, usage.total, config)
        if not lookups.fix:  # or else it could take minutes
            yield _transfers(topic, Path(root), config)
    except OSError as error:
        yield topic.problem(f"it gives an error: {error.strerror}", "mount it again")


def judge_mount(topic: Topic, mount: Mount) -> Finding:
    shown = ",".join(option for option in mount.options if len(option) <= _LONGEST_OPTION)
    text, figures = f"{mount.kind} from {mount.source} on {mount.point} ({shown})", mount._asdict()
    asks_again = any(o.startswith(("lookupcache=pos", "lookupcache=none")) for o in mount.options)
    if mount.kind in ("nfs", "nfs4") and not asks_again:
        text += "\nA block that this host has missed goes on missing for up to a minute."
        return topic.warning(text, "mount it with -o lookupcache=positive", **figures)
    if loss := _DOES_NOT_LAST.get(mount.kind):
        fix = "for a cache that lasts, name a directory on a disk or a volume"
        return topic.warning(f"{text}: {loss}", fix, **figures)
    return topic.ok(text, **figures)


def judge_latency(topic: Topic, latency: float, config: StoreConfig) -> Finding:
    milliseconds = latency * 1000
    text = f"looking for a file takes {milliseconds:.3g} ms"
    needed = milliseconds * max(_PROMPT_BLOCKS / config.posix_lookup_concurrency, 1)
    if needed <= config.lookup_timeout_ms:
        return topic.ok(text, latency_ms=milliseconds)
    fix = "raise lookup_timeout_ms or posix_lookup_concurrency, or use a nearer mount"
    if milliseconds > config.lookup_timeout_ms:
        return topic.problem(f"{text}, so every lookup would be late", fix, latency_ms=milliseconds)
    text += f", so the lookup of {_PROMPT_BLOCKS} blocks would be late"
    return topic.warning(text, fix, latency_ms=milliseconds)


def judge_space(topic: Topic, free: int, total: int, config: StoreConfig) -> Finding:
    if not total:
        return topic.ok("the mount does not report its size")
    text = f"{size_text(free)} of {size_text(total)} is free"
    figures = {"free_bytes": free, "total_bytes": total}
    # What the store already holds is not free, so only the disk's size can tell.
    if (share := config.capacity_bytes // len(config.storage_backends)) > total:
        text += f", and its share of posix_capacity_gb is {size_text(share)}"
        return topic.warning(text, "lower posix_capacity_gb", **figures)
    if free < _LITTLE_SPACE:
        fix = "make room, as with `ucm-adapt store prune`, since saves fail on a full disk"
        return topic.warning(text, fix, **figures)
    return topic.ok(text, **figures)


def _lookup_seconds(root: str) -> float:
    """Of a name that no client can have remembered."""
    path = Path(root, f"ucm-adapt-doctor-{secrets.token_hex(8)}")
    return seconds(path.exists)


def _transfers(topic: Topic, root: Path, config: StoreConfig) -> Finding:
    # Another user's server may have made the store, and then only that part has to be ours.
    place = root / names.TOP if (root / names.TOP).is_dir() else root
    if not os.access(place, os.W_OK | os.X_OK):
        fix = "mount it for writing, give it a group of the server's user, and `chmod 2770` it"
        return topic.warning(f"{place} cannot be written, so it can only serve hits", fix)
    try:
        report = measure(place, _WORKLOAD, 1, config.io_direct, lambda *_: None)
    except BenchError as error:
        return topic.problem(f"blocks cannot be stored: {error}", "make room, or mend the mount")
    speeds = {timing.work: _WORKLOAD.size / timing.store_s / 1e9 for timing in report.timings}
    save, load = speeds["dump"], speeds["cold load"]
    text = f"{size_text(_WORKLOAD.size)} of blocks were saved at {save:.2g} GB/s"
    text += f" and loaded at {load:.2g}, with {'direct' if report.direct_io else 'buffered'} I/O"
    figures = {"save_gb_per_s": save, "load_gb_per_s": load, "direct_io": report.direct_io}
    if config.io_direct and not report.direct_io:
        return topic.warning(f"{text}, since it has no other", "set io_direct: false", **figures)
    return topic.ok(text, **figures)
