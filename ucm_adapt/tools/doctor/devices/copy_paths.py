"""Tries every copy path of a device, each in a process of its own, and judges the server's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ucm_adapt.errors import UcmError
from ucm_adapt.store import StoreConfig
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.devices.inventory import Accelerator
from ucm_adapt.tools.doctor.findings import Finding, Topic

PAGE_BYTES = (8 << 10, 64 << 10)
TOTAL_BYTES = 128 << 20
PATIENCE_S = 90  # for each step, of which the first imports torch
TORCHS_COPY = "torch's own pinned copy"
CAPTURE = "beside a graph capture"

# The steps without which a server still works, and what their failure calls for.
_HARMLESS = {
    TORCHS_COPY: "free some host memory, and run this again for the bandwidths",
    CAPTURE: "none is needed unless your engine captures graphs while it serves, as vLLM does not",
}
_TRIALS = f"{__package__}.in_child:run_trials"
_SLOW_SHARE = 0.5  # of torch's pinned copy
_MUCH_QUICKER = 1.5


@dataclass
class Outcome:
    """How far one path got."""

    path: str
    device: str = ""  # as a server's log describes it
    passed: list[str] = field(default_factory=list)
    # For each page size: `page_bytes`, and GB/s as `save`, `load`, `torch_save` and `torch_load`.
    bandwidth: list[dict[str, float]] = field(default_factory=list)
    step: str = "opening"
    error: str | None = None

    @property
    def load_share(self) -> float:
        return min(each["load"] / each["torch_load"] for each in self.bandwidth)


def examine(
    accelerator: Accelerator, config: StoreConfig, progress: Callable[[str], None]
) -> Iterator[Finding]:
    outcomes = []
    for path in dict.fromkeys([config.cuda_copy, *accelerator.copy_paths]):
        progress(f"copy path {path}")
        outcomes.append(_try(accelerator.device, path, config))
    yield from judge(accelerator.device, outcomes)


def judge(device: str, outcomes: list[Outcome]) -> Iterator[Finding]:
    """The first outcome is of the configured path, and only its failure stops a server."""
    used = outcomes[0]
    sound = [outcome for outcome in outcomes if outcome.error is None]
    best = max(sound, key=lambda outcome: outcome.load_share, default=None)
    for outcome in outcomes:
        topic = Topic("copies", f"{outcome.path} on {device}")
        figures = {"passed": outcome.passed, "bandwidth": outcome.bandwidth}
        text = _text(outcome, is_used=outcome is used)
        if outcome.error and outcome.step in _HARMLESS:
            yield topic.warning(text, _HARMLESS[outcome.step], **figures)
        elif outcome.error and outcome is used:
            fix = f"set cuda_copy: {best.path}" if best else "update the driver; no path works"
            yield topic.problem(text, fix, **figures)
        elif outcome.error:
            yield topic.warning(text, f"do not set cuda_copy: {outcome.path}", **figures)
        elif outcome is used and best and best.load_share > _MUCH_QUICKER * used.load_share:
            yield topic.warning(text, f"set cuda_copy: {best.path}, which loads faster", **figures)
        elif outcome is used and used.load_share < _SLOW_SHARE:
            fix = "loads are slow: measure again while idle, then raise cache_stream_number"
            yield topic.warning(text, fix, **figures)
        else:
            yield topic.ok(text, **figures)


def _text(outcome: Outcome, is_used: bool) -> str:
    lines = [f"failed at {outcome.step}: {outcome.error}"] if outcome.error else []
    if outcome.passed:
        lines.append(f"passed {', '.join(outcome.passed)}")
    if is_used and outcome.device:
        lines.append(f"A server would use this one: {outcome.device}")
    lines += (
        "Pages of {kib:2} KiB: saves {save:.1f} and loads {load:.1f} GB/s; "
        "torch's pinned copy {torch_save:.1f} and {torch_load:.1f}".format(
            kib=int(each["page_bytes"]) >> 10, **each
        )
        for each in outcome.bandwidth
    )
    return "\n".join(lines)


def _try(device: str, path: str, config: StoreConfig) -> Outcome:
    outcome = Outcome(path)
    arguments = (device, path, config, TOTAL_BYTES)
    try:
        for latest in child.results(_TRIALS, *arguments, patience=PATIENCE_S):
            outcome = latest
    except UcmError as error:
        outcome.error = str(error)
        outcome.passed = [step for step in outcome.passed if step != outcome.step]
    return outcome
