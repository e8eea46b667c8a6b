"""Measure the store on a mount, beside raw reads and writes of the same bytes."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
from pathlib import Path

from ucm_adapt.cli.arguments import count
from ucm_adapt.sizes import parse_size


def size(text: str) -> int:
    """Parses a size of at least one whole byte. A number without a unit is in bytes."""
    with contextlib.suppress(ValueError):
        if (value := parse_size(text, bare_unit=1)) >= 1 and value.denominator == 1:
            return int(value)
    raise argparse.ArgumentTypeError(
        f"expected a size in whole bytes, such as 4096, 256K or 4Mi, not {text!r}"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "G, GB, Gi and GiB are all 2**30. Nothing that is already in DIR is touched."
    parser.add_argument(
        "directory", metavar="DIR", help='a directory on the mount, or several joined by ":"'
    )
    for option, kind, default, meaning in (
        ("--block-size", size, "1M", "the KV of one block on one rank"),
        ("--fragments", count, "64", "the pieces of a block in memory, typically its layers"),
        ("--total-size", size, "256M", "all blocks together; each round writes it twice"),
        ("--rounds", count, "3", "the figures are the median of this many"),
    ):
        parser.add_argument(
            option,
            type=kind,
            default=default,
            metavar=kind.__name__.upper(),
            help=f"{meaning} (default: {default})",
        )
    parser.add_argument(
        "--chunk-blocks",
        type=count,
        metavar="COUNT",
        help="the blocks in a file, which is chunk_tokens over the engine's block size "
        "(default: 16, or fewer if that gives under 8 files)",
    )
    parser.add_argument("--buffered", action="store_true", help="as with io_direct: false")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.config import paths
    from ucm_adapt.tools.bench.mount import measure
    from ucm_adapt.tools.bench.workload import Workload
    from ucm_adapt.tools.output.progress import progress_bar

    directories = paths.from_arguments([args.directory])
    workload = Workload.within(args.total_size, args.block_size, args.fragments)
    workload = workload.in_chunks(args.chunk_blocks)
    # SIGTERM raises KeyboardInterrupt, as Ctrl-C does, so that the temporary files are removed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar() as progress:
            reports = [
                measure(Path(directory), workload, args.rounds, not args.buffered, progress)
                for directory in directories
            ]
    finally:
        signal.signal(signal.SIGTERM, previous)
    if args.format == "text":
        print("\n\n".join(report.as_text() for report in reports))
    elif len(reports) == 1:
        print(reports[0].as_json())
    else:
        print(json.dumps([json.loads(report.as_json()) for report in reports], indent=2))
    return 0
