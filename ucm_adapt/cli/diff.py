"""Show what changed between two engine releases in what ucm-adapt uses, and in their settings."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.report import render

_VIEWS = {
    "text": render.comparison_as_text,
    "json": render.comparison_as_json,
    "markdown": render.comparison_as_markdown,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="a wheel, a source directory or a requirement")
    add("new", metavar="NEW", help="the same, for the other release")
    add("--release", metavar="VERSION", help="the version of NEW, if it does not state it")
    add("--old-release", metavar="VERSION", help="the same, for OLD")
    add("--plugin", help="show what matters to this wheel, directory or requirement instead")
    add("--matrix", type=Path, metavar="PATH", help="use this compatibility matrix")
    add("--format", choices=_VIEWS, default="text", help="(default: text)")
    add("--summary", action="store_true", help="print the summary without each change in full")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.check import limits, projects
    from ucm_adapt.check.checker import Checker
    from ucm_adapt.check.diff.changes import compare
    from ucm_adapt.check.diff.engine_settings import new_settings
    from ucm_adapt.check.source import targets
    from ucm_adapt.check.source.environment import inspect_environment
    from ucm_adapt.compat import matrix

    engines = matrix.load(args.matrix)
    old = targets.open_release(args.old, engines, args.old_release, "--old-release")
    new = targets.open_release(args.new, engines, args.release)
    if old.engine != new.engine:
        raise TargetError(f"{args.old} is {old.engine}, but {args.new} is {new.engine}")
    engine = engines[old.engine]
    if args.plugin is None:
        project = projects.our_code(engine, inspect_environment([]).extensions)
    else:
        project = projects.plugin(targets.open_plugin(args.plugin), engine.name)
    with limits.deep_stack():
        comparison = compare(Checker(engine, old, project), Checker(engine, new, project))
        if args.plugin is None:
            comparison = replace(comparison, settings=new_settings(old, new))
    print(_VIEWS[args.format](comparison, summary_only=args.summary))
    return 0
