"""The generators that touch a device. Only a child process imports this module.

`inventory`, `pinning` and `copy_paths` each run one of them through `child.results`.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ucm_adapt.devices import copy_paths
from ucm_adapt.store import StoreConfig
from ucm_adapt.tools.doctor.devices import copy_checks
from ucm_adapt.tools.doctor.devices.copy_paths import (
    BASELINE_STEP,
    CAPTURE_STEP,
    PAGE_BYTES,
    PathResult,
)
from ucm_adapt.tools.doctor.devices.inventory import Accelerator, Inventory


def list_devices() -> Iterator[Inventory]:
    found = []
    if torch.accelerator.is_available():
        kind = torch.accelerator.current_accelerator().type
        for index in range(torch.accelerator.device_count()):
            device = torch.device(kind, index)
            properties = torch.get_device_module(device).get_device_properties(index)
            found.append(
                Accelerator(
                    str(device), properties.name, properties.total_memory, copy_paths(device)
                )
            )
    yield Inventory(str(torch.__version__), tuple(found))


def pin(name: str, config: StoreConfig, size: int) -> Iterator[tuple[int, int]]:
    """Sets up a memory tier of `size` bytes, and yields its pinned and its pageable bytes."""
    kv = copy_checks.new_kv(torch.device(name), page_bytes=16 << 10, total_bytes=2 << 20)
    with copy_checks.open_path(kv, config.cuda_copy, config, size) as opened:
        yield opened.device.pinned_bytes, opened.device.pageable_bytes


def check_path(name: str, path: str, config: StoreConfig, total_bytes: int) -> Iterator[PathResult]:
    """Runs every check of one copy path.

    The result so far is yielded before each step, so that the parent knows which step hung or
    crashed.
    """
    device, result = torch.device(name), PathResult(path)

    def begin(step: str) -> PathResult:
        result.step = step
        return result

    def note_pass() -> None:
        if result.step not in result.passed:
            result.passed.append(result.step)

    # A server chooses its copy path by the size of its pages, so every check runs at each size. The
    # checks that a server depends on come first, because a failure ends this process.
    speeds = {}
    for page_bytes in PAGE_BYTES:
        yield begin("opening")
        with copy_checks.open_path(
            copy_checks.new_kv(device, page_bytes, total_bytes), path, config
        ) as opened:
            result.device = str(opened.device)
            checks = {
                "right bytes": opened.check_bytes,
                "behind compute": opened.check_behind_compute,
            }
            for step, check in checks.items():
                yield begin(step)
                check()
                note_pass()
            yield begin("bandwidth")
            speeds[page_bytes] = opened.bandwidth()
            yield begin("closing")
    for page_bytes, measured in speeds.items():
        yield begin(BASELINE_STEP)
        baseline = copy_checks.pinned_bandwidth(copy_checks.new_kv(device, page_bytes, total_bytes))
        result.bandwidth.append(
            {"page_bytes": page_bytes, **measured._asdict()}
            | {"torch_save": baseline.save, "torch_load": baseline.load}
        )
    if copy_checks.can_capture(device):
        for page_bytes in PAGE_BYTES:
            yield begin(CAPTURE_STEP)
            kv = copy_checks.new_kv(device, page_bytes, total_bytes)
            with copy_checks.open_path(kv, path, config) as opened:
                opened.check_beside_capture()
                note_pass()
            del kv  # The next page size must not find this tensor still on the device.
    yield result
