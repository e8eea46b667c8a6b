"""The `copies` topic: checks each copy path of a device, each in a child process of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ucm_adapt.errors import UcmError
from ucm_adapt.store import StoreConfig
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.devices.inventory import Accelerator
from ucm_adapt.tools.doctor.findings import Finding, Topic
from ucm_adapt.tools.output.progress import Status

PAGE_BYTES = (8 << 10, 64 << 10)
TOTAL_BYTES = 128 << 20
# The timeout of each step. The first step includes the import of torch.
TIMEOUT_S = 90
BASELINE_STEP = "torch's own pinned copy"
CAPTURE_STEP = "beside a graph capture"

# A server works even if one of these steps fails. Each has the fix to suggest.
_OPTIONAL_STEPS = {
    BASELINE_STEP: "free some host memory, and run this again for the bandwidths",
    CAPTURE_STEP: (
        "none is needed unless your engine captures graphs while it serves, as vLLM does not"
    ),
}
_CHECK_PATH = f"{__package__}.in_child:check_path"
# The configured path earns a warning if it loads below this share of torch's pinned copy, or if
# another path is faster by this factor.
_SLOW_LOAD_RATIO = 0.5
_FASTER_PATH_FACTOR = 1.5


@dataclass
class PathResult:
    """What the checks of one copy path have found so far, and which step they have reached."""

    path: str
    # The device and its copy path, as a server's log describes them.
    device: str = ""
    passed: list[str] = field(default_factory=list)
    # One entry for each page size, with `page_bytes`, and with the speeds in GB/s as `save`,
    # `load`, `torch_save` and `torch_load`.
    bandwidth: list[dict[str, float]] = field(default_factory=list)
    step: str = "opening"
    error: str | None = None

    @property
    def load_ratio(self) -> float:
        """The speed of loads as a share of torch's pinned copy, at the worst page size."""
        return min(each["load"] / each["torch_load"] for each in self.bandwidth)


def diagnose(accelerator: Accelerator, config: StoreConfig, progress: Status) -> Iterator[Finding]:
    """Checks the configured copy path first, and then every other one that the device has."""
    results = []
    for path in dict.fromkeys([config.cuda_copy, *accelerator.copy_paths]):
        progress(f"copy path {path}")
        results.append(_check_in_child(accelerator.device, path, config))
    yield from assess(accelerator.device, results)


def assess(device: str, results: list[PathResult]) -> Iterator[Finding]:
    """Yields a finding for each result.

    The first result is that of the configured path. Only its failure is a problem, since a server
    would not use the others.
    """
    configured = results[0]
    working = [result for result in results if result.error is None]
    best = max(working, key=lambda result: result.load_ratio, default=None)
    for result in results:
        topic = Topic("copies", f"{result.path} on {device}")
        figures = {"passed": result.passed, "bandwidth": result.bandwidth}
        text = _describe(result, is_configured=result is configured)
        if result.error and result.step in _OPTIONAL_STEPS:
            yield topic.warning(text, _OPTIONAL_STEPS[result.step], **figures)
        elif result.error and result is configured:
            fix = f"set cuda_copy: {best.path}" if best else "update the driver; no path works"
            yield topic.problem(text, fix, **figures)
        elif result.error:
            yield topic.warning(text, f"do not set cuda_copy: {result.path}", **figures)
        elif (
            result is configured
            and best
            and best.load_ratio > _FASTER_PATH_FACTOR * configured.load_ratio
        ):
            yield topic.warning(text, f"set cuda_copy: {best.path}, which loads faster", **figures)
        elif result is configured and configured.load_ratio < _SLOW_LOAD_RATIO:
            fix = "loads are slow: measure again while idle, then raise cache_stream_number"
            yield topic.warning(text, fix, **figures)
        else:
            yield topic.ok(text, **figures)


def _describe(result: PathResult, is_configured: bool) -> str:
    lines = [f"failed at {result.step}: {result.error}"] if result.error else []
    if result.passed:
        lines.append(f"passed {', '.join(result.passed)}")
    if is_configured and result.device:
        lines.append(f"A server would use this one: {result.device}")
    for speeds in result.bandwidth:
        lines.append(
            f"Pages of {int(speeds['page_bytes']) >> 10:2} KiB: "
            f"saves {speeds['save']:.1f} and loads {speeds['load']:.1f} GB/s; "
            f"torch's pinned copy {speeds['torch_save']:.1f} and {speeds['torch_load']:.1f}"
        )
    return "\n".join(lines)


def _check_in_child(device: str, path: str, config: StoreConfig) -> PathResult:
    """Returns the child's last result, so that an error is attributed to the step that it ended."""
    result = PathResult(path)
    arguments = (device, path, config, TOTAL_BYTES)
    try:
        for latest in child.results(_CHECK_PATH, *arguments, timeout_s=TIMEOUT_S):
            result = latest
    except UcmError as error:
        result.error = str(error)
        # The step may have passed at one page size before it failed at the next.
        result.passed = [step for step in result.passed if step != result.step]
    return result
