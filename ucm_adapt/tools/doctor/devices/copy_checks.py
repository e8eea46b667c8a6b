"""Trials of one copy path, through the store's Cache stage, so that no disk plays a part.

It needs only torch. On torch's CPU device all but the graph capture runs too, though nothing there
is ever behind. A faulty driver can hang or crash the process that runs a trial.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import random
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ucm_adapt.devices import TorchDevice, current_stream, open_device
from ucm_adapt.errors import UcmError
from ucm_adapt.store import Fragment, Memory, Partition, Store, StoreConfig, Task
from ucm_adapt.tools.bench.workload import BenchError, Workload, finish, seconds

_WHERE = Partition(bytes(16))
# Long enough that a copy which does not wait for it gets ahead of it.
_COMPUTE_S = 0.2
_MEMORY_ONLY = StoreConfig([], store_pipeline="Cache")


class CopyError(UcmError):
    """A copy path failed a trial."""


class Bandwidth(NamedTuple):
    """In GB/s, from the device and to it."""

    save: float
    load: float


def new_kv(
    device: torch.device, page_bytes: int, total_bytes: int, layers: int = 64
) -> torch.Tensor:
    """Bytes of the shape [layers, slots, page_bytes]. A block has one page in each layer."""
    slots = Workload.within(total_bytes, layers * page_bytes, layers).blocks
    return torch.zeros(layers, slots, page_bytes, dtype=torch.uint8, device=device)


def can_capture(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def pinned_bandwidth(kv: torch.Tensor, rounds: int = 5) -> Bandwidth:
    """The most that a path could reach: torch's copy of all of `kv` at once, to pinned memory."""
    host = torch.empty(kv.shape, dtype=kv.dtype, pin_memory=kv.device.type != "cpu")
    save = _speed(kv, rounds, lambda: host.copy_(kv, non_blocking=True))
    return Bandwidth(save, _speed(kv, rounds, lambda: kv.copy_(host, non_blocking=True)))


@contextlib.contextmanager
def open_path(
    kv: torch.Tensor, path: str, config: StoreConfig = _MEMORY_ONLY, tier_bytes: int = 0
) -> Iterator[CopyPath]:
    """`path` is a value of `cuda_copy`. One that cannot be opened raises `UnsupportedError`.

    `kv` is shaped as by `new_kv`, with any strides between its pages, and is overwritten. `config`
    gives the streams and deadlines. The memory tier holds all of `kv`, or `tier_bytes` if more.
    """
    layers, slots, page_bytes = kv.shape
    holds_kv = Workload(layers * page_bytes, layers, slots).cache_gb
    config = dataclasses.replace(
        config,
        storage_backends=(),
        master_server_address="",
        store_pipeline="Cache",
        cache_policy="lru",
        cache_buffer_capacity_gb=max(holds_kv, tier_bytes / 2**30),
        cuda_copy=path,
    )
    module = torch.get_device_module(kv.device)
    module.set_device(kv.device)
    module.synchronize()
    # An engine computes on a stream of its own, with which nothing synchronises by itself.
    with module.stream(module.Stream()), Store(config) as store:
        yield CopyPath(kv, store)


class CopyPath:
    """Each `check_` method raises `CopyError` if the path fails it."""

    def __init__(self, kv: torch.Tensor, store: Store) -> None:
        _, slots, page_bytes = kv.shape
        self.device = open_device([kv], store.config, page_bytes)
        self._kv, self._store = kv, store
        parts = [[Fragment(layer.data_ptr(), page_bytes, kv.stride(1))] for layer in kv]
        self._memory = Memory(parts, slots, kv, self.device)
        store.prepare(self._memory)
        # Scattered, as an engine's blocks soon are. Each comes back to another slot than it left.
        self._sources = random.Random(0).sample(range(slots), slots)
        self._targets = self._sources[1:] + self._sources[:1]
        self._hashes: list[bytes] = []

    def check_bytes(self) -> None:
        """Saves and loads move the right bytes, and a load touches no other slot."""
        saved = self._noise()
        self._fill(saved)
        self._forget()
        self._finish(self._dump())
        self._fill(expected := self._noise())
        count = math.ceil(len(self._hashes) / 2)
        self._finish(self._load(count), count)
        expected[:, self._targets[:count]] = saved[:, self._sources[:count]]
        self._require(expected, "blocks were saved and loaded")

    def check_behind_compute(self) -> None:
        """A save waits for the compute that writes its KV, and a load for a slot's last owner."""
        self._round_trip(self._finish, "blocks were saved and loaded behind running compute")

    def check_beside_capture(self, error_mode: str | None = None) -> None:
        """Copies that are under way neither spoil a CUDA graph's capture nor suffer from it.

        The default for torch's `capture_error_mode` is the strictest that the path allows.
        """
        if error_mode is None:
            error_mode = "thread_local" if isinstance(self.device, TorchDevice) else "global"
        counter, side = torch.zeros(1, device=self._kv.device), torch.cuda.Stream()
        graphs = []

        def capture(meanwhile: Callable[[], object]) -> None:
            graphs.append(graph := torch.cuda.CUDAGraph())
            try:
                # Not through torch.cuda.graph, which would first wait for the compute.
                with torch.cuda.stream(side):
                    graph.capture_begin(capture_error_mode=error_mode)
                    try:
                        counter.add_(1)
                        meanwhile()
                    finally:
                        graph.capture_end()
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise CopyError(f"a graph capture failed: {cause}") from error

        def finish_during_a_capture(task: Task) -> None:
            capture(task.wait)
            self._finish(task)

        # A first capture loads kernels and takes memory, either of which may wait for compute.
        counter.add_(0)
        capture(lambda: None)
        self._round_trip(finish_during_a_capture, "blocks were saved and loaded during a capture")
        for graph in graphs:
            graph.replay()
        if counter.item() != len(graphs):
            raise CopyError("a graph that was captured beside a copy does not replay")

    def bandwidth(self, rounds: int = 5) -> Bandwidth:
        """Medians, for all of the slots in one task. It also requires the right bytes."""
        saved = self._noise()
        self._fill(saved)
        save = _speed(self._kv, rounds, lambda: self._finish(self._dump()), self._forget)
        load = _speed(self._kv, rounds, lambda: self._finish(self._load()), self._kv.zero_)
        self._require(self._moved(saved), "blocks were saved and loaded at full speed")
        return Bandwidth(save, load)

    def _round_trip(self, wait: Callable[[Task], None], what: str) -> None:
        saved, stale = self._noise(), self._noise()
        compute = _Compute(self._kv)
        self._fill(stale)
        self._forget()
        compute.then_write(saved)
        wait(self._dump())
        _synchronize(self._kv)
        compute.then_write(stale)
        wait(self._load())
        self._require(self._moved(saved), what)

    def _noise(self) -> torch.Tensor:
        return torch.randint(256, self._kv.shape, dtype=torch.uint8, device=self._kv.device)

    def _fill(self, values: torch.Tensor) -> None:
        self._kv.copy_(values)
        _synchronize(self._kv)

    def _moved(self, saved: torch.Tensor) -> torch.Tensor:
        """What the slots hold once every block has been loaded."""
        moved = torch.empty_like(saved)
        moved[:, self._targets] = saved[:, self._sources]
        return moved

    def _forget(self) -> None:
        """The store would not copy a block that it already has."""
        self._store.clear_cache()
        self._hashes = [os.urandom(32) for _ in self._sources]

    def _dump(self) -> Task:
        stream = current_stream(self._kv.device)
        return self._store.dump(_WHERE, self._hashes, self._memory, self._sources, stream=stream)

    def _load(self, count: int | None = None) -> Task:
        hashes, slots = self._hashes[:count], self._targets[:count]
        stream = current_stream(self._kv.device)
        return self._store.load(_WHERE, hashes, self._memory, slots, stream=stream)

    def _finish(self, task: Task, count: int | None = None) -> None:
        try:
            finish(task, count or len(self._hashes))
        except BenchError as error:
            raise CopyError(str(error)) from None

    def _require(self, expected: torch.Tensor, what: str) -> None:
        _synchronize(self._kv)
        if wrong := int((self._kv != expected).any(dim=2).sum()):
            pages = math.prod(self._kv.shape[:2])
            raise CopyError(f"{wrong} of {pages} pages had wrong bytes after {what}")


class _Compute:
    """Keeps the current stream busy, as a forward pass does."""

    def __init__(self, kv: torch.Tensor) -> None:
        self._kv = kv
        # Large on a GPU, so that a few launches will do: the host waits once its queue is full.
        size = 256 if kv.device.type == "cpu" else 4096
        self._matrix, self._product = torch.zeros(2, size, size, device=kv.device)
        once = min(_seconds_to_finish(kv, self._multiply) for _ in range(3))
        self._repeats = math.ceil(_COMPUTE_S / once)

    def then_write(self, values: torch.Tensor) -> None:
        for _ in range(self._repeats):
            self._multiply()
        self._kv.copy_(values)

    def _multiply(self) -> None:
        torch.mm(self._matrix, self._matrix, out=self._product)


def _synchronize(kv: torch.Tensor) -> None:
    torch.get_device_module(kv.device).synchronize(kv.device)


def _seconds_to_finish(kv: torch.Tensor, work: Callable[[], object]) -> float:
    _synchronize(kv)
    return seconds(work) + seconds(lambda: _synchronize(kv))


def _speed(
    kv: torch.Tensor,
    rounds: int,
    work: Callable[[], object],
    prepare: Callable[[], object] = lambda: None,
) -> float:
    """In GB/s. A first round, which warms everything up, does not count."""
    times = []
    for _ in range(1 + rounds):
        prepare()
        times.append(_seconds_to_finish(kv, work))
    return float(kv.numel() / statistics.median(times[1:]) / 1e9)
