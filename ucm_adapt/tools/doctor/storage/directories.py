"""The `directory` topic: the mount, latency, free space and speed of each store directory."""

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
from ucm_adapt.tools.output.units import counted, size_text

# The time that a child process has for each finding.
TIMEOUT_S = 20

_WORKLOAD = Workload(block_size=1 << 20, fragments=64, blocks=16, chunk_blocks=4)
_LOOKUPS = 5
# The directories that are diagnosed at once. Each takes a process, with the workload in its memory.
_MAX_CHILDREN = 8
# The lookup of a long prompt has to find about this many files within its deadline. However many
# threads it has, it also waits for about this many answers one after another.
_PROMPT_FILES, _SERIAL_ANSWERS = 256, 8
_LOW_SPACE_BYTES = GIB
# Longer mount options are not shown, since an overlay mount lists every one of its layers.
_MAX_OPTION_LENGTH = 40
_VOLATILE_FILE_SYSTEMS = {
    **dict.fromkeys(("tmpfs", "ramfs"), "its files take memory, and a reboot loses them"),
    "overlay": "its files are lost with the container",
}


def diagnose(config: StoreConfig) -> Iterator[Finding]:
    roots = config.storage_backends
    if config.cache_policy_directory and config.policy_state_root not in roots:
        yield from _run_in_child("require_in_child", str(config.policy_state_root), config)
    # The directories are diagnosed concurrently, so that several hung mounts cost one timeout.
    with ThreadPoolExecutor(_MAX_CHILDREN) as pool:
        for findings in pool.map(
            lambda root: _run_in_child("diagnose_in_child", root, config), roots
        ):
            yield from findings


def _run_in_child(function: str, root: str, config: StoreConfig) -> list[Finding]:
    """Collects the findings of a generator of this module, and adds one if its process fails."""
    topic, findings = Topic("directory", root), []
    try:
        for finding in child.results(f"{__name__}:{function}", root, config, timeout_s=TIMEOUT_S):
            findings.append(finding)
    except child.ChildTimeoutError as error:
        mount = mount_of(root)
        where = f" ({mount.kind} from {mount.source} on {mount.point})" if mount else ""
        text = f"{error}{where}, so a server would get no hits from it"
        findings.append(topic.problem(text, "restore the mount's server, or mount it again"))
    except UcmError as error:
        findings.append(topic.problem(str(error), "mend the mount, or name another directory"))
    return findings


def require_in_child(root: str, config: StoreConfig) -> Iterator[Finding]:
    """Yields a problem if a starting server would refuse the directory, and otherwise nothing."""
    only_root = StoreConfig([root], store_health=config.store_health, origin="a start would stop")
    try:
        mounts.require_directories(only_root)
    except ConfigError as error:
        fix = "create or mount it, and let the server's user into it"
        yield Topic("directory", root).problem(str(error), fix)


def diagnose_in_child(root: str, config: StoreConfig) -> Iterator[Finding]:
    """Yields the findings about one directory. Any call on the directory may hang."""
    topic = Topic("directory", root)
    if problems := list(require_in_child(root, config)):
        yield from problems
        return
    try:
        if mount := mount_of(os.path.realpath(root)):
            yield assess_mount(topic, mount)
        latency = statistics.median(_lookup_seconds(root) for _ in range(_LOOKUPS))
        yield (lookups := assess_latency(topic, latency, config))
        usage = shutil.disk_usage(root)
        yield assess_space(topic, usage.free, usage.total, config)
        yield from _format_1_findings(topic, root)
        # On a mount that is already known to be slow, the measurement could take minutes.
        if not lookups.fix:
            yield _measure_speed(topic, Path(root), config)
    except OSError as error:
        yield topic.problem(f"it gives an error: {error.strerror}", "mount it again")


def assess_mount(topic: Topic, mount: Mount) -> Finding:
    """Warns about NFS's caching of missing names, and about files that do not persist."""
    shown = ",".join(option for option in mount.options if len(option) <= _MAX_OPTION_LENGTH)
    text, figures = f"{mount.kind} from {mount.source} on {mount.point} ({shown})", mount._asdict()
    rechecks_misses = any(
        o.startswith(("lookupcache=pos", "lookupcache=none")) for o in mount.options
    )
    if mount.kind in ("nfs", "nfs4") and not rechecks_misses:
        text += "\nA block that this host has missed goes on missing for up to a minute."
        return topic.warning(text, "mount it with -o lookupcache=positive", **figures)
    if loss := _VOLATILE_FILE_SYSTEMS.get(mount.kind):
        fix = "for a cache that lasts, name a directory on a disk or a volume"
        return topic.warning(f"{text}: {loss}", fix, **figures)
    return topic.ok(text, **figures)


def assess_latency(topic: Topic, latency: float, config: StoreConfig) -> Finding:
    """Compares the seconds that one `stat` takes with the deadline of a lookup."""
    milliseconds = latency * 1000
    text = f"looking for a file takes {milliseconds:.3g} ms"
    prompt_ms = milliseconds * (_SERIAL_ANSWERS + _PROMPT_FILES / config.posix_lookup_concurrency)
    if prompt_ms <= config.lookup_timeout_ms:
        return topic.ok(text, latency_ms=milliseconds)
    fix = "raise lookup_timeout_ms or posix_lookup_concurrency, or use a nearer mount"
    if milliseconds > config.lookup_timeout_ms:
        return topic.problem(f"{text}, so every lookup would be late", fix, latency_ms=milliseconds)
    text += ", so the lookup of a long prompt would be late"
    return topic.warning(text, fix, latency_ms=milliseconds)


def assess_space(topic: Topic, free: int, total: int, config: StoreConfig) -> Finding:
    """Warns if the disk is nearly full, or smaller than the directory's share of the capacity."""
    if not total:
        return topic.ok("the mount does not report its size")
    text = f"{size_text(free)} of {size_text(total)} is free"
    figures = {"free_bytes": free, "total_bytes": total}
    # The share is compared with the disk's size and not with its free space, because the store's
    # own blocks may already fill much of it.
    if (share := config.capacity_bytes // len(config.storage_backends)) > total:
        text += f", and its share of posix_capacity_gb is {size_text(share)}"
        return topic.warning(text, "lower posix_capacity_gb", **figures)
    if free < _LOW_SPACE_BYTES:
        fix = "make room, as with `ucm-adapt store prune`, since saves fail on a full disk"
        return topic.warning(text, fix, **figures)
    return topic.ok(text, **figures)


def _format_1_findings(topic: Topic, root: str) -> Iterator[Finding]:
    if found := len(names.directories(Path(root, names.FORMAT_1.top), names.NAMESPACE)):
        text = f"it has {counted(found, 'namespace')} in format 1, which servers "
        text += "also read; `ucm-adapt store prune --stored-format 1` removes that"
        yield topic.ok(text, format_1_namespaces=found)


def _lookup_seconds(root: str) -> float:
    """Times a `stat` of a random name, for which no client-side cache can have an answer."""
    path = Path(root, f"ucm-adapt-doctor-{secrets.token_hex(8)}")
    return seconds(path.exists)


def _measure_speed(topic: Topic, root: Path, config: StoreConfig) -> Finding:
    """Runs a small `ucm-adapt bench` in the directory."""
    # Another user's server may have created the store. Then this user needs write access only to
    # the store's own top directory, and not to the root.
    top = root / names.FORMAT_2.top
    directory = top if top.is_dir() else root
    if not os.access(directory, os.W_OK | os.X_OK):
        fix = "mount it for writing, give it a group of the server's user, and `chmod 2770` it"
        return topic.warning(f"{directory} cannot be written, so it can only serve hits", fix)
    try:
        report = measure(directory, _WORKLOAD, 1, config.io_direct, lambda *_: None)
    except BenchError as error:
        return topic.problem(f"chunks cannot be stored: {error}", "make room, or mend the mount")
    speeds = {timing.operation: _WORKLOAD.size / timing.store_s / 1e9 for timing in report.timings}
    save, load = speeds["dump"], speeds["cold load"]
    text = f"{size_text(_WORKLOAD.size)} of chunks were saved at {save:.2g} GB/s"
    text += f" and loaded at {load:.2g}, with {'direct' if report.direct_io else 'buffered'} I/O"
    figures = {"save_gb_per_s": save, "load_gb_per_s": load, "direct_io": report.direct_io}
    if config.io_direct and not report.direct_io:
        return topic.warning(f"{text}, since it has no other", "set io_direct: false", **figures)
    return topic.ok(text, **figures)
