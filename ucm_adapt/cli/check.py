"""Say whether an engine release fits, without importing or running it."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import itertools
from collections.abc import Iterator
from pathlib import Path

from ucm_adapt.check import Verdict
from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.report import render

_VIEWS = {"text": render.as_text, "json": render.as_json, "markdown": render.as_markdown}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="a wheel, a source directory or a requirement (default: the installed engine)",
    )
    add("--all", action="store_true", help="check every release in the matrix")
    add("--python", type=Path, metavar="PATH", help="check the engine of this interpreter")
    add("--release", metavar="VERSION", help="the version of a TARGET that does not state it")
    add("--plugin", help="check this wheel, directory or requirement instead of ucm-adapt")
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out the plugin's files whose paths match; may be repeated",
    )
    add("--matrix", type=Path, metavar="PATH", help="use this compatibility matrix")
    add("--format", choices=_VIEWS, default="text", help="(default: text)")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would only rescan the trees that the check keeps.

    `gc.freeze` spares the same scan at exit.
    """
    atexit.register(gc.freeze)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.check import projects
    from ucm_adapt.check.checker import Checker
    from ucm_adapt.check.source import targets
    from ucm_adapt.check.source.environment import inspect_environment
    from ucm_adapt.compat import matrix

    if args.release and (len(args.targets) != 1 or args.all):
        raise TargetError("--release needs exactly one TARGET")
    if args.exclude and args.plugin is None:
        raise TargetError("--exclude needs --plugin")
    engines = matrix.load(args.matrix)
    environment = inspect_environment(engines, args.python)
    plugin = None if args.plugin is None else targets.open_plugin(args.plugin)
    # It is an error if a plugin does not use an engine that it is checked against. Few plugins use
    # a static-only engine, so those are checked only if the user names them.
    implied = [name for name in engines if plugin is None or not engines[name].static_only]
    implied = implied or list(engines)
    named = list(args.targets)
    if args.all:
        named += (f"{name}=={version}" for name in implied for version in engines[name].releases)
    installed = targets.installed_releases(environment, implied) if args.python or not named else []

    reports = []
    # Releases are opened one at a time, so that only one is in memory.
    opened = (targets.open_release(target, engines, args.release) for target in named)
    for release in itertools.chain(installed, opened):
        engine = engines[release.engine]
        if plugin is None:
            project = projects.our_code(engine, environment.extensions)
        else:
            project = projects.plugin(plugin, engine.name, args.exclude)
        with _collector_paused():
            reports.append(Checker(engine, release, project).report())
    print(_VIEWS[args.format](reports))

    if any(report.is_broken for report in reports):
        return 1
    if undecided := [r for r in reports if Verdict.UNDECIDED in r.verdicts.values()]:
        releases = ", ".join(f"{report.engine} {report.release}" for report in undecided)
        raise TargetError(f"cannot decide whether {releases} fits: see the undecided findings")
    return 0
