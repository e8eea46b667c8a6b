"""Measure the store on a mount, beside raw reads and writes of the same bytes."""

from __future__ import annotations

import argparse
import re
import signal
import sys
from pathlib import Path

_SHIFTS = {"": 0, "k": 10, "m": 20, "g": 30}


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+)(?:([kmg])(?:i?b)?)?", text.lower())
    if match is None or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a size such as 4096, 256K or 4M, not {text!r}")
    return int(match[1]) << _SHIFTS[match[2] or ""]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "K, M and G are powers of 1024. Nothing that is already in DIR is touched."
    parser.add_argument("directory", metavar="DIR", type=Path, help="a directory on the mount")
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
    parser.add_argument("--buffered", action="store_true", help="as with io_direct: false")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.bench.mount import measure
    from ucm_adapt.bench.progress import progress_bar
    from ucm_adapt.bench.workload import Workload

    workload = Workload.within(args.total_size, args.block_size, args.fragments)
    # SIGTERM unwinds as Ctrl-C does, so that it too leaves no files behind.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar() as progress:
            report = measure(args.directory, workload, args.rounds, not args.buffered, progress)
    except KeyboardInterrupt:
        print("ucm-adapt: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(report.as_json() if args.format == "json" else report.as_text())
    return 0
