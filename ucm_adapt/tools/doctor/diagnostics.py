"""Runs all of the doctor's topics, in the order in which they are reported."""

from __future__ import annotations

from collections.abc import Iterator

from ucm_adapt.tools.doctor.devices import copy_paths, inventory, pinning
from ucm_adapt.tools.doctor.findings import Finding, would_work
from ucm_adapt.tools.doctor.software import configuration, engines, variables
from ucm_adapt.tools.doctor.storage import directories
from ucm_adapt.tools.doctor.trial import launches, restart
from ucm_adapt.tools.output.progress import Status


def diagnose(source: str | None, with_trial: bool, progress: Status) -> Iterator[Finding]:
    """Yields every finding as soon as it is made.

    `source` is the command's CONFIG argument: a configuration, or a store's directories.
    """
    engine_names = engines.installed()
    progress("reading the settings")
    settings, findings = configuration.diagnose(source, engine_names)
    if not would_work(findings):
        # The other topics are slow, and would have to be run again with the corrected settings.
        yield from findings
        yield from variables.diagnose(engine_names, sparse=False)
        return
    progress("checking the engine")
    yield from engines.diagnose(engine_names)
    yield from findings
    yield from variables.diagnose(engine_names, settings.sparse is not None)
    config = settings.store

    progress("looking for devices")
    accelerators, device_findings = inventory.diagnose()
    yield from device_findings
    # A server is assumed to have a worker on every device, but only the first device is tried.
    device = accelerators[0] if accelerators else None
    workers = max(len(accelerators), 1)
    yield from pinning.diagnose_limits(config, workers)
    # SGLang does its own copies to the device, so our copy paths matter only to vLLM.
    if device and engine_names != ["sglang"]:
        progress("pinning memory")
        yield pinning.diagnose_device(device, config, workers)
        yield from copy_paths.diagnose(device, config, progress)

    progress("measuring the directories")
    yield from directories.diagnose(config)
    if with_trial:
        for name in engine_names:
            if name in launches.ENGINES:
                yield from restart.diagnose(name, settings, device, progress)
