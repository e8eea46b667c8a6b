"""What child processes do on a device, for `hardware`, `pinning` and `paths`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ucm_adapt.devices import copy_paths
from ucm_adapt.doctor import copies
from ucm_adapt.doctor.hardware import Accelerator, Hardware
from ucm_adapt.doctor.paths import PAGE_BYTES, Outcome
from ucm_adapt.store import StoreConfig


def survey() -> Iterator[Hardware]:
    found = []
    if torch.accelerator.is_available():
        kind = torch.accelerator.current_accelerator().type
        for index in range(torch.accelerator.device_count()):
            device = torch.device(kind, index)
            facts = torch.get_device_module(device).get_device_properties(index)
            found.append(
                Accelerator(str(device), facts.name, facts.total_memory, copy_paths(device))
            )
    yield Hardware(str(torch.__version__), tuple(found))


def pin(name: str, config: StoreConfig, size: int) -> Iterator[tuple[int, int]]:
    """Yields the bytes that were pinned, and those that were not."""
    kv = copies.new_kv(torch.device(name), page_bytes=16 << 10, total_bytes=2 << 20)
    with copies.open_path(kv, config.cuda_copy, config, size) as opened:
        yield opened.device.pinned_bytes, opened.device.pageable_bytes


def run_trials(name: str, path: str, config: StoreConfig, total_bytes: int) -> Iterator[Outcome]:
    """It yields before each step, so that a hang or crash has a name."""
    device, outcome = torch.device(name), Outcome(path)
    # A server picks its path by the size of its pages, so each size gets every trial.
    for page_bytes in PAGE_BYTES:
        kv = copies.new_kv(device, page_bytes, total_bytes)
        with copies.open_path(kv, path, config) as opened:
            outcome.device = str(opened.device)
            checks: dict[str, Callable[[], None]] = {"right bytes": opened.check_bytes}
            checks["behind compute"] = opened.check_behind_compute
            if copies.can_capture(device):
                checks["beside a graph capture"] = opened.check_beside_capture
            for step, check in checks.items():
                outcome.step = step
                yield outcome
                check()
                if step not in outcome.passed:
                    outcome.passed.append(step)
            outcome.step = "bandwidth"
            yield outcome
            ours, theirs = opened.bandwidth(), copies.pinned_bandwidth(kv)
            outcome.bandwidth.append(
                {"page_bytes": page_bytes, **ours._asdict()}
                | {"torch_save": theirs.save, "torch_load": theirs.load}
            )
            outcome.step = "closing and opening again"
            yield outcome
