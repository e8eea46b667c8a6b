"""A full network store, with tiny bytes but production's counts and delays."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.network import capacity, lookups, operations
from benchmarks.results import Row

# Each section has the `add_arguments` and `measure` of a part.
SECTIONS = {"lookups": lookups, "capacity": capacity, "operations": operations}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=SECTIONS, action="append", help="default: all sections")
    for section in SECTIONS.values():
        section.add_arguments(parser)


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    for name, section in SECTIONS.items():
        if name in (args.only or SECTIONS):
            print(f"Measuring {name}", file=sys.stderr)
            (scratch / name).mkdir()
            yield from section.measure(args, scratch / name)
