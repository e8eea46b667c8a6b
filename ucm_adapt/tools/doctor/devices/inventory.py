"""The `devices` topic: which accelerators torch sees."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ucm_adapt.errors import UcmError
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.findings import Finding, Topic
from ucm_adapt.tools.output.units import size_text

_TIMEOUT_S = 120
_LIST_DEVICES = f"{__package__}.in_child:list_devices"


class Accelerator(NamedTuple):
    """One device, as plain data that a process without torch can hold."""

    # torch's name for the device, such as "cuda:0".
    device: str
    name: str
    memory_bytes: int
    # The values of `cuda_copy` that could work on this device.
    copy_paths: tuple[str, ...]


class Inventory(NamedTuple):
    """The version of torch, and the accelerators that it sees."""

    torch: str
    accelerators: tuple[Accelerator, ...]


def diagnose() -> tuple[tuple[Accelerator, ...], list[Finding]]:
    """Returns the accelerators, which later topics need, and the findings about them."""
    try:
        (inventory,) = child.results(_LIST_DEVICES, timeout_s=_TIMEOUT_S)
    except UcmError as error:
        fix = "install the engine's own torch, and see that the device's driver answers"
        return (), [Topic("devices").problem(f"torch cannot list them: {error}", fix)]
    return inventory.accelerators, list(_assess(inventory))


def _assess(inventory: Inventory) -> Iterator[Finding]:
    version = inventory.torch
    if not inventory.accelerators:
        text = f"torch {version} sees no accelerator, so KV would be in host memory"
        if any(Path("/dev").glob("nvidia[0-9]*")):
            fix = (
                "look at CUDA_VISIBLE_DEVICES, and at whether the driver is as new as torch's CUDA"
            )
            yield Topic("devices").warning(f"{text}, yet there is a GPU", fix, torch=version)
        else:
            yield Topic("devices").ok(text, torch=version)
    for each in inventory.accelerators:
        text = f"{each.name} with {size_text(each.memory_bytes)}, under torch {version}"
        figures = {"torch": version, "name": each.name, "memory_bytes": each.memory_bytes}
        yield Topic("devices", each.device).ok(text, **figures)
