"""Every part of the examination, in the order in which it is reported."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from ucm_adapt.errors import UcmError
from ucm_adapt.tools.doctor.devices import copy_paths, pinning
from ucm_adapt.tools.doctor.devices.inventory import Accelerator, Hardware, survey
from ucm_adapt.tools.doctor.findings import Finding, Topic, would_work
from ucm_adapt.tools.doctor.software import configuration, engines, variables
from ucm_adapt.tools.doctor.storage import directories
from ucm_adapt.tools.doctor.trial import launches, restart
from ucm_adapt.tools.output.units import size_text


def examine(
    source: str | None, with_trial: bool, progress: Callable[[str], None]
) -> Iterator[Finding]:
    """`source` is a configuration or a store's directories. `progress` hears what is next."""
    names = engines.installed()
    progress("reading the settings")
    settings, findings = configuration.examine(source, names)
    if not would_work(findings):
        # The rest takes a while, and would have to be done again with the right settings.
        yield from findings
        yield from variables.examine(names, sparse=False)
        return
    progress("checking the engine")
    yield from engines.examine(names)
    yield from findings
    yield from variables.examine(names, settings.sparse is not None)
    config = settings.store

    progress("looking for devices")
    accelerators: tuple[Accelerator, ...] = ()
    try:
        hardware = survey()
    except UcmError as error:
        fix = "install the engine's own torch, and see that the device's driver answers"
        yield Topic("devices").problem(f"torch cannot list them: {error}", fix)
    else:
        yield from _devices(hardware)
        accelerators = hardware.accelerators
    first, workers = next(iter(accelerators), None), max(len(accelerators), 1)
    yield from pinning.examine_limits(config, workers)
    # SGLang copies between its host pools and the device itself.
    if first and names != ["sglang"]:
        progress("pinning memory")
        yield pinning.examine_device(first, config, workers)
        yield from copy_paths.examine(first, config, progress)

    progress("measuring the directories")
    yield from directories.examine(config)
    for name in names if with_trial else ():
        if name in launches.ENGINES:
            yield from restart.examine(name, settings, first, progress)


def _devices(hardware: Hardware) -> Iterator[Finding]:
    if not hardware.accelerators:
        text = f"torch {hardware.torch} sees no accelerator, so KV would be in host memory"
        if any(Path("/dev").glob("nvidia[0-9]*")):
            fix = (
                "look at CUDA_VISIBLE_DEVICES, and at whether the driver is as new as torch's CUDA"
            )
            yield Topic("devices").warning(f"{text}, yet there is a GPU", fix, torch=hardware.torch)
        else:
            yield Topic("devices").ok(text, torch=hardware.torch)
    for each in hardware.accelerators:
        text = f"{each.name} with {size_text(each.memory)}, under torch {hardware.torch}"
        figures = {"torch": hardware.torch, "name": each.name, "memory_bytes": each.memory}
        yield Topic("devices", each.device).ok(text, **figures)
