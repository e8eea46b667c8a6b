"""The static check: what our code uses of an engine, against what a release offers.

It reads sources with libcst, and never imports or runs the engine.
"""

from ucm_adapt.check.findings import Finding, ModuleReport, Report, Verdict
from ucm_adapt.check.report.render import findings_text

__all__ = ["Finding", "ModuleReport", "Report", "Verdict", "check_installed", "findings_text"]


def check_installed(engine: str) -> Report:
    """Check the engine that this interpreter would import, against every module for it."""
    # libcst is slow to import, and whoever only reads reports does not need it.
    from ucm_adapt.check import projects
    from ucm_adapt.check.checker import Checker
    from ucm_adapt.check.source import targets
    from ucm_adapt.check.source.environment import inspect_environment
    from ucm_adapt.compat import matrix

    table = matrix.load()[engine]
    environment = inspect_environment([engine])
    (release,) = targets.installed_releases(environment, [engine])
    return Checker(table, release, projects.our_code(table, environment.extensions)).report()
