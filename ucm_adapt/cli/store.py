"""List, explain, scrub or prune a store's directory, beside running servers."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ucm_adapt.errors import UcmError
from ucm_adapt.log import printable
from ucm_adapt.sizes import parse_size

if TYPE_CHECKING:
    from ucm_adapt.tools.store import explain, listing, prune, scrub
    from ucm_adapt.tools.store.tree import Tree

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]+)?) ?"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def age(text: str) -> float:
    """Parses an age such as `7d` into seconds."""
    if (match := re.fullmatch(_NUMBER + "([smhdw])", text)) is None:
        raise argparse.ArgumentTypeError(f"expected an age such as 30m, 12h or 7d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def size(text: str) -> int:
    """Parses a size into bytes.

    A unit is required. A user who types 500 probably means gigabytes, as in `posix_capacity_gb`,
    and pruning to 500 bytes would empty the store.
    """
    try:
        return int(parse_size(text))
    except ValueError:
        problem = f"expected a size such as 500G, 500Gi or 4096B, not {text!r}"
        raise argparse.ArgumentTypeError(problem) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if some file could not be read or removed, and 2 on an error."
    actions = parser.add_subparsers(required=True, dest="action", metavar="ACTION")
    for name, summary in (
        ("ls", "List the namespaces, with their model, size and age."),
        ("explain", "Name the fields that keep namespaces from sharing blocks."),
        ("scrub", "Verify every file, and remove the damaged ones."),
        ("prune", "Remove namespaces, or the files that have gone unused longest."),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.set_defaults(dry_run=False)
        action.add_argument("directories", metavar="DIR", nargs="+", help="as in storage_backends")
        if name != "ls":
            action.add_argument(
                "--namespace",
                metavar="ID",
                action="append",
                default=[],
                help="only this one, by the start of its id; can be repeated",
            )
        action.add_argument(
            "--stored-format",
            type=int,
            choices=(1, 2),
            help="only the namespaces in this format: 2 has chunks, and 1 single blocks",
        )
        if name == "prune":
            action.epilog = "With --namespace or --stored-format alone, whole namespaces go."
            action.add_argument(
                "--older-than", metavar="AGE", type=age, help="unused for so long, such as 7d"
            )
            action.add_argument(
                "--max-size", metavar="SIZE", type=size, help="keep so much, such as 500G (GiB)"
            )
        if name in ("scrub", "prune"):
            action.add_argument("--dry-run", action="store_true", help="report, but remove nothing")
        action.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.config import paths
    from ucm_adapt.store.names import FORMATS
    from ucm_adapt.tools.output.progress import progress_bar
    from ucm_adapt.tools.store.tree import Tree

    roots = [Path(root) for root in paths.from_arguments(args.directories)]
    formats = [each for each in FORMATS if args.stored_format in (None, each.number)]
    with progress_bar() as progress:
        tree = Tree(roots, progress, args.dry_run, formats)
        report = _run_action(tree, args)
    if args.format == "json":
        print(json.dumps({**dataclasses.asdict(report), "errors": tree.errors}, indent=2))
    else:
        print("\n".join(map(printable, report.lines())))
    for error in tree.errors:
        print(f"ucm-adapt: {printable(error)}", file=sys.stderr)
    return 1 if tree.errors else 0


def _run_action(
    tree: Tree, args: argparse.Namespace
) -> listing.Listing | explain.Explanation | scrub.ScrubReport | prune.PruneReport:
    from ucm_adapt.tools.store import explain, listing, prune, scrub

    if args.action == "ls":
        return listing.list_namespaces(tree)
    if args.action == "explain":
        return explain.explain(tree, args.namespace)
    if args.action == "scrub":
        return scrub.scrub(tree, args.namespace)
    has_limit = args.older_than is not None or args.max_size is not None
    if not (args.namespace or args.stored_format or has_limit):
        raise UcmError(
            "say what to prune, with --namespace, --stored-format, --older-than or --max-size"
        )
    return prune.prune(tree, args.namespace, args.older_than, args.max_size)
