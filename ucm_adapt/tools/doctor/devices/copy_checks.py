"""Checks one copy path for correct bytes, stream ordering, graph capture and bandwidth.

Blocks move between a tensor and the memory tier, so no disk is involved, and only torch is needed.
Every check but the graph capture also runs on torch's CPU device, although compute there is
synchronous, so a copy cannot overtake it. A faulty driver can hang or crash the calling process.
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

_PARTITION = Partition(bytes(16))
# The compute that is queued before a copy lasts this long, so that a copy which does not wait for
# it is sure to overtake it.
_COMPUTE_S = 0.2
_MEMORY_ONLY = StoreConfig([], store_pipeline="Cache")


class CopyError(UcmError):
    """A copy path failed a check."""


class Bandwidth(NamedTuple):
    """Speeds in GB/s. A save copies from the device, and a load copies to it."""

    save: float
    load: float


def new_kv(
    device: torch.device, page_bytes: int, total_bytes: int, layers: int = 64
) -> torch.Tensor:
    """Returns a stand-in for a KV cache: zero bytes of shape [layers, slots, page_bytes].

    A block has one page in each layer.
    """
    slots = Workload.within(total_bytes, layers * page_bytes, layers).blocks
    return torch.zeros(layers, slots, page_bytes, dtype=torch.uint8, device=device)


def can_capture(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def pinned_bandwidth(kv: torch.Tensor, rounds: int = 5) -> Bandwidth:
    """Measures the best that a path could do: torch's one copy of all of `kv` to pinned memory."""
    host = torch.empty(kv.shape, dtype=kv.dtype, pin_memory=kv.device.type != "cpu")
    save = _median_gb_per_s(kv, rounds, lambda: host.copy_(kv, non_blocking=True))
    return Bandwidth(save, _median_gb_per_s(kv, rounds, lambda: kv.copy_(host, non_blocking=True)))


@contextlib.contextmanager
def open_path(
    kv: torch.Tensor, path: str, config: StoreConfig = _MEMORY_ONLY, tier_bytes: int = 0
) -> Iterator[CopyPath]:
    """Opens a store that copies to and from `kv` by `path`, which is a value of `cuda_copy`.

    `kv` has the shape that `new_kv` gives, with any strides between its pages, and is overwritten.
    `config` supplies the number of copy streams and the deadlines. The memory tier holds all of
    `kv`, or `tier_bytes` if that is more. A path that cannot be opened raises `UnsupportedError`.
    """
    layers, slots, page_bytes = kv.shape
    kv_capacity_gb = Workload(layers * page_bytes, layers, slots).cache_gb
    config = dataclasses.replace(
        config,
        storage_backends=(),
        master_server_address="",
        store_pipeline="Cache",
        cache_policy="lru",
        cache_buffer_capacity_gb=max(kv_capacity_gb, tier_bytes / 2**30),
        cuda_copy=path,
    )
    module = torch.get_device_module(kv.device)
    module.set_device(kv.device)
    module.synchronize()
    # An engine computes on a stream of its own. Unlike the default stream, that has no implicit
    # synchronisation with others, which could hide a missing wait.
    with module.stream(module.Stream()), Store(config) as store:
        yield CopyPath(kv, store)


class CopyPath:
    """An open copy path. Each `check_` method raises `CopyError` if the path fails it."""

    def __init__(self, kv: torch.Tensor, store: Store) -> None:
        _, slots, page_bytes = kv.shape
        self.device = open_device([kv], store.config, page_bytes)
        self._kv, self._store = kv, store
        parts = [[Fragment(layer.data_ptr(), page_bytes, kv.stride(1))] for layer in kv]
        self._memory = Memory(parts, slots, kv, self.device)
        store.prepare(self._memory)
        # The slots are shuffled, as an engine's blocks soon are. Each block is loaded into a
        # different slot from the one that it was saved from.
        self._sources = random.Random(0).sample(range(slots), slots)
        self._targets = self._sources[1:] + self._sources[:1]
        self._hashes: list[bytes] = []

    def check_bytes(self) -> None:
        """Checks that saves and loads move the right bytes, and a load touches no other slot."""
        saved = self._random_kv()
        self._fill(saved)
        self._use_new_hashes()
        self._finish(self._dump())
        self._fill(expected := self._random_kv())
        count = math.ceil(len(self._hashes) / 2)
        self._finish(self._load(count), count)
        expected[:, self._targets[:count]] = saved[:, self._sources[:count]]
        self._require_equal(expected, "blocks were saved and loaded")

    def check_behind_compute(self) -> None:
        """Checks that copies wait for the compute that was queued before them.

        A save must wait for the compute that writes its KV. A load must wait for the compute of the
        request that last owned its slots.
        """
        self._round_trip(self._finish, "blocks were saved and loaded behind running compute")

    def check_beside_capture(self, error_mode: str | None = None) -> None:
        """Checks that a running copy and the capture of a CUDA graph do not break each other.

        `error_mode` is torch's `capture_error_mode`. The default is the strictest mode that the
        path allows.
        """
        if error_mode is None:
            error_mode = "thread_local" if isinstance(self.device, TorchDevice) else "global"
        counter, side = torch.zeros(1, device=self._kv.device), torch.cuda.Stream()
        graphs = []

        def capture(during_capture: Callable[[], object]) -> None:
            graphs.append(graph := torch.cuda.CUDAGraph())
            try:
                # `torch.cuda.graph` is not used, because it first waits for the queued compute.
                with torch.cuda.stream(side):
                    graph.capture_begin(capture_error_mode=error_mode)
                    try:
                        counter.add_(1)
                        during_capture()
                    finally:
                        graph.capture_end()
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise CopyError(f"a graph capture failed: {cause}") from error

        def finish_during_a_capture(task: Task) -> None:
            capture(task.wait)
            self._finish(task)

        # The first capture loads kernels and allocates memory, and either may wait for queued
        # compute. So it is made here, before any compute is queued.
        counter.add_(0)
        capture(lambda: None)
        self._round_trip(finish_during_a_capture, "blocks were saved and loaded during a capture")
        for graph in graphs:
            graph.replay()
        if counter.item() != len(graphs):
            raise CopyError("a graph that was captured beside a copy does not replay")

    def bandwidth(self, rounds: int = 5) -> Bandwidth:
        """Measures the median speed of one task for all slots, and checks the bytes too."""
        saved = self._random_kv()
        self._fill(saved)
        save = _median_gb_per_s(
            self._kv, rounds, lambda: self._finish(self._dump()), self._use_new_hashes
        )
        load = _median_gb_per_s(
            self._kv, rounds, lambda: self._finish(self._load()), self._kv.zero_
        )
        self._require_equal(
            self._expected_after_load(saved), "blocks were saved and loaded at full speed"
        )
        return Bandwidth(save, load)

    def _round_trip(self, wait: Callable[[Task], None], what: str) -> None:
        """Saves and then loads every block, each time behind compute that writes the slots.

        A save that is too early stores the stale bytes, and a load that is too early is overwritten
        with them.
        """
        saved, stale = self._random_kv(), self._random_kv()
        compute = _Compute(self._kv)
        self._fill(stale)
        self._use_new_hashes()
        compute.then_write(saved)
        wait(self._dump())
        _synchronize(self._kv)
        compute.then_write(stale)
        wait(self._load())
        self._require_equal(self._expected_after_load(saved), what)

    def _random_kv(self) -> torch.Tensor:
        return torch.randint(256, self._kv.shape, dtype=torch.uint8, device=self._kv.device)

    def _fill(self, values: torch.Tensor) -> None:
        self._kv.copy_(values)
        _synchronize(self._kv)

    def _expected_after_load(self, saved: torch.Tensor) -> torch.Tensor:
        """Returns what the slots hold once every block of `saved` has been loaded."""
        moved = torch.empty_like(saved)
        moved[:, self._targets] = saved[:, self._sources]
        return moved

    def _use_new_hashes(self) -> None:
        """Empties the memory tier and takes new hashes, since the store skips a known block."""
        self._store.clear_cache()
        self._hashes = [os.urandom(32) for _ in self._sources]

    def _dump(self) -> Task:
        stream = current_stream(self._kv.device)
        return self._store.dump(
            _PARTITION, self._hashes, self._memory, self._sources, stream=stream
        )

    def _load(self, count: int | None = None) -> Task:
        hashes, slots = self._hashes[:count], self._targets[:count]
        stream = current_stream(self._kv.device)
        return self._store.load(_PARTITION, hashes, self._memory, slots, stream=stream)

    def _finish(self, task: Task, count: int | None = None) -> None:
        try:
            finish(task, count or len(self._hashes))
        except BenchError as error:
            raise CopyError(str(error)) from None

    def _require_equal(self, expected: torch.Tensor, what: str) -> None:
        _synchronize(self._kv)
        if wrong := int((self._kv != expected).any(dim=2).sum()):
            pages = math.prod(self._kv.shape[:2])
            raise CopyError(f"{wrong} of {pages} pages had wrong bytes after {what}")


class _Compute:
    """Keeps the current stream busy with matrix products, as a forward pass would."""

    def __init__(self, kv: torch.Tensor) -> None:
        self._kv = kv
        # On a GPU the matrices are large, so that a few kernel launches fill the time. With many
        # launches the driver's queue would fill up, and the host would wait for it.
        size = 256 if kv.device.type == "cpu" else 4096
        self._matrix, self._product = torch.zeros(2, size, size, device=kv.device)
        once = min(_seconds_to_finish(kv, self._multiply) for _ in range(3))
        self._repeats = math.ceil(_COMPUTE_S / once)

    def then_write(self, values: torch.Tensor) -> None:
        """Queues about `_COMPUTE_S` of compute, followed by a write of `values` to the KV."""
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


def _median_gb_per_s(
    kv: torch.Tensor,
    rounds: int,
    work: Callable[[], object],
    prepare: Callable[[], object] = lambda: None,
) -> float:
    """Times `work`, which moves all of `kv`. One more round runs first as a warm-up."""
    times = []
    for _ in range(1 + rounds):
        prepare()
        times.append(_seconds_to_finish(kv, work))
    return float(kv.numel() / statistics.median(times[1:]) / 1e9)
