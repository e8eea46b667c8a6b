"""`nox -s bench`: runs one part or all, prints the rows, and rewrites the manual's tables."""

from __future__ import annotations

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    engine,
    fleet,
    hicache,
    mount,
    network,
    page,
    peer_environment,
    rates,
    scale,
    sparse,
    store,
)
from benchmarks.results import table
from ucm_adapt.errors import UcmError

PARTS = {
    "store": store,
    "network": network,
    "rates": rates,
    "engine": engine,
    "mount": mount,
    "scale": scale,
}
# This part needs SGLang's environment and the others vLLM's, so nox starts it separately.
SGLANG = {"sglang": hicache}
# This part needs the path of a trace, so it runs only when it is named.
FLEET = {"fleet": fleet}


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--directory", type=Path, help="on the disk to measure; else TMPDIR")
    shared.add_argument(
        "--page",
        type=Path,
        default=peer_environment.ROOT / "docs" / "performance.md",
        help="the page to rewrite",
    )
    shared.add_argument("--print-only", action="store_true", help="leave the page alone")
    parser = argparse.ArgumentParser(
        prog="nox -s bench --", description="With no part, all but fleet run."
    )
    parts = parser.add_subparsers(dest="part", required=True)
    for name, part in (PARTS | SGLANG | FLEET).items():
        part.add_arguments(parts.add_parser(name, parents=[shared], help=part.__doc__))
    sparse.add_arguments(parts.add_parser("sparse", help=sparse.__doc__))
    return parser


def _run(arguments: list[str]) -> None:
    args = _parser().parse_args(arguments)
    if args.part in FLEET:  # The page names the trace, but not its place on this machine.
        arguments = [args.trace.name if Path(each) == args.trace else each for each in arguments]
    command = f"nox -s bench -- {shlex.join(arguments)}"
    # This part writes docs/sparse.md itself.
    if args.part == "sparse":
        sparse.run(args, command)
        return
    with tempfile.TemporaryDirectory(prefix="ucm-bench-", dir=args.directory) as scratch:
        rows = list((PARTS | SGLANG | FLEET)[args.part].measure(args, Path(scratch).resolve()))
        print(f"\n{table(rows)}\n", flush=True)
    if not args.print_only:
        page.rewrite(args.page, args.part, command, rows)


def main() -> None:
    every_part = [[name] for name in (*PARTS, "sparse")]
    invocations = [sys.argv[1:]] if sys.argv[1:] else every_part
    try:
        for arguments in invocations:
            _run(arguments)
    except UcmError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
