"""The static check, which compares what our code uses of an engine with what a release offers.

The check reads sources, and never imports or runs the engine. `checker.Checker` is the entry point
for one release, and `diff` compares two releases. They are built from these packages, each of which
imports only those above it in this list:

- `source` finds a release's files and cuts them into statements.
- `resolve` finds what each name refers to, and infers the type of each expression.
- `rules` walks the checked code and reports each use of the engine that would fail.

The results are the plain data classes in `findings`, which `report` prints. `projects` lists the
code that is checked, and `limits` bounds the work. docs/check.md has more.
"""

from ucm_adapt.check.findings import Finding, ModuleReport, Report, Verdict
from ucm_adapt.check.report.render import findings_text

__all__ = ["Finding", "ModuleReport", "Report", "Verdict", "check_installed", "findings_text"]


def check_installed(engine: str) -> Report:
    """Check the installed release of `engine` against the adapter and every patch module."""
    # libcst is slow to import, and a caller that only reads reports does not need it.
    from ucm_adapt.check import projects
    from ucm_adapt.check.checker import Checker
    from ucm_adapt.check.source import targets
    from ucm_adapt.check.source.environment import inspect_environment
    from ucm_adapt.compat import matrix

    table = matrix.load()[engine]
    environment = inspect_environment([engine])
    (release,) = targets.installed_releases(environment, [engine])
    return Checker(table, release, projects.our_code(table, environment.extensions)).report()
