"""The `engine` topic: whether each installed engine passes the static check, and takes patches."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ucm_adapt.check import check_installed, findings_text
from ucm_adapt.compat import activation, matrix
from ucm_adapt.errors import UcmError
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.findings import Finding, Topic

_TIMEOUT_S = 120


def installed() -> list[str]:
    """Returns the names of the engines in the matrix that are installed here."""
    return [name for name in matrix.load() if matrix.is_installed(name)]


def diagnose(names: list[str]) -> Iterator[Finding]:
    if not names:
        fix = "install ucm-adapt into the environment that has vLLM or SGLang, and run it there"
        yield Topic("engine").problem(f"none is installed in {sys.prefix}", fix)
    for name in names:
        try:
            yield from child.results(f"{__name__}:diagnose_in_child", name, timeout_s=_TIMEOUT_S)
        except UcmError as error:
            fix = "do as that says, or install both afresh in a new environment"
            yield Topic("engine", name).problem(f"ucm-adapt cannot be applied: {error}", fix)


def diagnose_in_child(name: str) -> Iterator[Finding]:
    """Checks one engine, and applies our patches, which is why it runs in a child process.

    The patches are only registered for import time. The engine itself is not imported.
    """
    engine, release = matrix.load()[name], matrix.installed_release(name)
    topic, report = Topic("engine", f"{name} {release}"), check_installed(name)
    figures = {"tested": engine.is_tested(release), "check": report.verdicts}
    details = "".join(f"\n{line}" for line in findings_text(report).splitlines())
    if report.is_broken:
        fix = f"upgrade ucm-adapt, or install a supported release, such as {engine.releases[-1]}"
        yield topic.problem(f"it does not fit{details}", fix, **figures)
        return
    if name == "vllm" and release.local == "cpu":
        text = "this build for CPUs is untested, and packs its weights out of our sight"
        fix = "set ENABLE_UCM_PATCH=1, with which they are fingerprinted as they load"
        yield topic.warning(text, fix, **figures)
    activation.activate(name)
    fit = "it fits" if report.fits else "nothing is broken, but not everything could be decided"
    if engine.is_tested(release):
        yield topic.ok(f"tested; by the static check, {fit}{details}", **figures)
    else:
        fix = "run `ucm-adapt doctor --trial`, which sees what a static check cannot"
        yield topic.warning(f"untested; by the static check, {fit}{details}", fix, **figures)
