"""Writes /sys and /proc trees that describe a host, and inspects this process's real threads."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

from ucm_adapt.cpu_binding import cpu_list, topology, unbind

INFORMATION = """\
Model: \t\t NVIDIA H100 80GB HBM3
IRQ:   \t\t 18
GPU UUID: \t {uuid}
Video BIOS: \t 96.00.74.00.01
Bus Type: \t PCIe
DMA Size: \t 52 bits
Bus Location: \t {address}
Device Minor: \t {minor}
GPU Excluded:\t No
"""
BUSES = ["18", "2a", "3a", "5d", "9a", "ab", "ba", "db"]


def uuid(index):
    return f"GPU-{index}f3a9c1e-52b7-4d08-9e6a-7c41d0b8a2f{index}"


def write_host(root, cores, nodes, gpu_nodes=(), granted=range(8)):
    """Describes a host under `root`. Each of `cores` and `nodes` is a CPU list, such as "0-3".

    `gpu_nodes` has each GPU's NUMA node. Only the GPUs in `granted` get a device file.
    """
    system = "sys/devices/system"
    files = {f"{system}/node/node{n}/cpulist": cpus for n, cpus in enumerate(nodes)}
    for core in cores:
        for cpu in cpu_list.parse(core):
            files[f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list"] = core
    for index, node in enumerate(gpu_nodes):
        address, minor = f"0000:{BUSES[index]}:00.0", index ^ 2  # Minors need not be in PCI order.
        information = INFORMATION.format(uuid=uuid(index), address=address, minor=minor)
        files[f"proc/driver/nvidia/gpus/{address}/information"] = information
        files[f"sys/bus/pci/devices/{address}/numa_node"] = node
        if index in granted:
            files[f"dev/nvidia{minor}"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def two_sockets(root, gpu_nodes=(0, 0, 0, 0, 1, 1, 1, 1), **options):
    """Describes two sockets of 32 cores. As on Intel's servers, core n has CPUs n and n + 64."""
    cores = [f"{n},{n + 64}" for n in range(64)]
    return write_host(root, cores, ["0-31,64-95", "32-63,96-127"], gpu_nodes, **options)


@contextlib.contextmanager
def on_two_cpus(root, siblings=False, gpu_nodes=()):
    """Confines this process to two real CPUs. They look like two cores, or one with `siblings`."""
    before = {thread: cpus for thread, _, cpus in threads()}
    allowed = os.sched_getaffinity(0)
    first, second = sorted(allowed)[:2]
    both = f"{first},{second}"
    write_host(root, [both] if siblings else both.split(","), [both], gpu_nodes)
    _set_all(lambda _: {first, second})
    try:
        with mock.patch.object(topology, "ROOT", root):
            yield first, second
    finally:
        unbind()
        _set_all(lambda thread: before.get(thread, allowed))


def threads():
    """Yields the id, name and CPUs of each thread."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            thread = int(task.name)
            yield thread, (task / "comm").read_text(), frozenset(os.sched_getaffinity(thread))


def placements():
    """Returns the distinct CPU sets of the engine's threads, and those of the store's threads."""
    # A new store thread sets its affinity and then its name, so wait until nothing changes.
    last = None
    while (now := set(threads())) != last:
        last = now
        time.sleep(0.05)
    found = {False: set(), True: set()}
    for _, name, cpus in now:
        found[name.startswith("ucm-")].add(tuple(sorted(cpus)))
    return found[False], found[True]


def _set_all(cpus_of):
    for thread, _, _ in threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cpus_of(thread))
