"""Reads the host's cores, NUMA nodes and NVIDIA GPUs from /sys and /proc."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.cpu_binding import cpu_list
from ucm_adapt.cpu_binding.cpu_list import Cpus

ROOT = Path("/")  # Tests point this at a directory tree that describes another host.


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU that this process may open."""

    uuid: str
    node: int | None  # Its NUMA node, or None if the firmware does not say.


@dataclass(frozen=True)
class Topology:
    """The host as this process may use it. A *CPU* is a hardware thread of a *core*."""

    cores: tuple[Cpus, ...]  # Each core's CPUs, without those that the process may not use.
    nodes: Mapping[int, Cpus]  # Each NUMA node's CPUs.
    gpus: tuple[Gpu, ...]  # In the order of their PCI addresses.

    @classmethod
    def read(cls, allowed: Cpus) -> Topology:
        system = ROOT / "sys/devices/system"
        cores = {_siblings(system, cpu) & allowed for cpu in allowed}
        nodes = {
            int(path.parent.name.removeprefix("node")): cpu_list.parse(path.read_text())
            for path in system.glob("node/node[0-9]*/cpulist")
        }
        return cls(tuple(sorted(cores, key=min)), nodes, tuple(_gpus()))

    @property
    def cpus(self) -> Cpus:
        return frozenset().union(*self.cores)


def _siblings(system: Path, cpu: int) -> Cpus:
    path = system / f"cpu/cpu{cpu}/topology/thread_siblings_list"
    # A sandbox's kernel may lack this file. Each CPU then counts as a core.
    return cpu_list.parse(path.read_text()) if path.exists() else frozenset([cpu])


def _gpus() -> Iterator[Gpu]:
    for path in sorted(ROOT.glob("proc/driver/nvidia/gpus/*/information")):
        lines = (line.partition(":") for line in path.read_text().splitlines())
        fields = {key: value.strip() for key, _, value in lines}
        # A container or a job can be shown GPUs that it may not open. CUDA does not count those.
        if os.access(ROOT / f"dev/nvidia{fields.get('Device Minor')}", os.R_OK | os.W_OK):
            yield Gpu(fields.get("GPU UUID", ""), _node(path.parent.name))


def _node(address: str) -> int | None:
    path = ROOT / "sys/bus/pci/devices" / address / "numa_node"
    node = int(path.read_text()) if path.exists() else -1
    return None if node < 0 else node
