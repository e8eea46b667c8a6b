"""Times the store's copies on a real GPU, beside torch's pinned copy of the same bytes.

Blocks have 64 fragments and move to and from the Cache stage, so that the disk plays no part.
"""

import os
import statistics
import time
from collections.abc import Callable

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Device, Fragment, Memory, Partition, Store, StoreConfig, Task

TOTAL = 512 << 20
FRAGMENTS = 64
ROUNDS = 5


def gigabytes_per_second(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return TOTAL / statistics.median(times) / 1e9


def finish(task: Task, blocks: int) -> None:
    if not task.wait() or task.prefix() != blocks:
        raise RuntimeError(f"a transfer failed: {task.error()}")


def measure(kv: torch.Tensor, block_size: int, device: Device) -> tuple[float, float]:
    blocks, size = TOTAL // block_size, block_size // FRAGMENTS
    parts = [[Fragment(layer.data_ptr(), size, size)] for layer in kv.view(FRAGMENTS, -1)]
    memory, where = Memory(parts, blocks, kv, device), Partition(bytes(16))
    hashes, slots = [os.urandom(32) for _ in range(blocks)], range(blocks)
    with (
        Store(
            StoreConfig([], store_pipeline="Cache", cache_buffer_capacity_gb=2 * TOTAL / 2**30)
        ) as store,
    ):
        store.prepare(memory)
        expected = kv.clone()
        dump = gigabytes_per_second(
            lambda: finish(store.dump(where, hashes, memory, slots), blocks)
        )
        kv.zero_()
        load = gigabytes_per_second(
            lambda: finish(store.load(where, hashes, memory, slots), blocks)
        )
    if not torch.equal(kv, expected):
        raise RuntimeError("the loaded bytes differ from those that were dumped")
    return dump, load


def main() -> None:
    kv = torch.randint(0, 256, (TOTAL,), dtype=torch.uint8, device="cuda:0")
    pinned = torch.empty(TOTAL, dtype=torch.uint8, pin_memory=True)
    out = gigabytes_per_second(lambda: pinned.copy_(kv, non_blocking=True))
    back = gigabytes_per_second(lambda: kv.copy_(pinned, non_blocking=True))
    print(f"{torch.cuda.get_device_name(0)}, GB/s, median of {ROUNDS}")
    print(f"{'':24}{'from GPU':>10}{'to GPU':>10}")
    print(f"{'torch, pinned':24}{out:10.1f}{back:10.1f}")
    for copy in ("plain", "batch", "kernel"):
        try:
            device = Device.cuda(0, copy=copy)
        except UnsupportedError as error:
            print(error)
            continue
        for block_size in (256 << 10, 4 << 20):
            dump, load = measure(kv, block_size, device)
            print(f"{f'{copy}, {block_size >> 10} KiB':24}{dump:10.1f}{load:10.1f}")


if __name__ == "__main__":
    main()
