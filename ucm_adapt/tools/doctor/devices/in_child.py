"""What child processes do on a device, for `hardware`, `pinning` and `paths`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ucm_adapt.devices import copy_paths
from ucm_adapt.store import StoreConfig
from ucm_adapt.tools.doctor.devices import copy_checks
from ucm_adapt.tools.doctor.devices.copy_paths import CAPTURE, PAGE_BYTES, TORCHS_COPY, Outcome
from ucm_adapt.tools.doctor.devices.inventory import Accelerator, Hardware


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
    kv = copy_checks.new_kv(torch.device(name), page_bytes=16 << 10, total_bytes=2 << 20)
    with copy_checks.open_path(kv, config.cuda_copy, config, size) as opened:
        yield opened.device.pinned_bytes, opened.device.pageable_bytes


def run_trials(name: str, path: str, config: StoreConfig, total_bytes: int) -> Iterator[Outcome]:
    """It yields before each step, so that a hang or crash has a name."""
    device, outcome = torch.device(name), Outcome(path)

    def begin(step: str) -> Outcome:
        outcome.step = step
        return outcome

    def note_pass() -> None:
        if outcome.step not in outcome.passed:
            outcome.passed.append(outcome.step)

    # A server picks its path by the size of its pages, so each size gets every trial. What a
    # server needs comes first, since a failure ends the process.
    speeds = {}
    for page_bytes in PAGE_BYTES:
        yield begin("opening")
        with copy_checks.open_path(
            copy_checks.new_kv(device, page_bytes, total_bytes), path, config
        ) as each:
            outcome.device = str(each.device)
            checks = {"right bytes": each.check_bytes, "behind compute": each.check_behind_compute}
            for step, check in checks.items():
                yield begin(step)
                check()
                note_pass()
            yield begin("bandwidth")
            speeds[page_bytes] = each.bandwidth()
            yield begin("closing")
    for page_bytes, ours in speeds.items():
        yield begin(TORCHS_COPY)
        theirs = copy_checks.pinned_bandwidth(copy_checks.new_kv(device, page_bytes, total_bytes))
        outcome.bandwidth.append(
            {"page_bytes": page_bytes, **ours._asdict()}
            | {"torch_save": theirs.save, "torch_load": theirs.load}
        )
    for page_bytes in PAGE_BYTES if copy_checks.can_capture(device) else ():
        yield begin(CAPTURE)
        with copy_checks.open_path(
            copy_checks.new_kv(device, page_bytes, total_bytes), path, config
        ) as each:
            each.check_beside_capture()
            note_pass()
    yield outcome
