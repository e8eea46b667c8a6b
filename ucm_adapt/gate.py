"""The start-up gate: an untested release starts only if the static check finds nothing broken."""

from __future__ import annotations

import os

from ucm_adapt.compat import matrix
from ucm_adapt.errors import CompatibilityError
from ucm_adapt.log import logger

# This environment variable records a passed check. The engine's other processes inherit it, so a
# start runs the check only once.
_PASSED = "_UCM_ADAPT_CHECKED_{}"


def require_fit(name: str) -> None:
    """Raise CompatibilityError, with the findings, unless the installed engine can be used.

    A tested release passes at once, without importing the check. An untested release is checked,
    and starts with a warning if nothing is broken.
    """
    engine, release = matrix.load()[name], matrix.installed_release(name)
    if engine.is_too_old(release):
        raise CompatibilityError(
            f"{name} {release} is older than {engine.releases[0]}, the oldest supported release"
        )
    passed = _PASSED.format(name.upper())
    if engine.is_tested(release) or os.environ.get(passed) == str(release):
        return

    from ucm_adapt.check import check_installed, findings_text

    report = check_installed(name)
    if report.is_broken:
        raise CompatibilityError(
            f"{name} {release} does not fit this ucm-adapt. Upgrade ucm-adapt, or go back to a "
            f"supported release, such as {engine.releases[-1]}.\n{findings_text(report)}"
        )
    result = "it fits" if report.fits else "nothing is broken, but not everything could be decided"
    # The static check sees names and signatures, but not a change of behaviour.
    trial = "" if engine.static_only else ". Run `ucm-adapt doctor --trial` to see it work"
    logger.warning("%s %s is untested; by the static check, %s%s", name, release, result, trial)
    for line in findings_text(report).splitlines():
        logger.warning("%s", line)
    os.environ[passed] = str(release)
