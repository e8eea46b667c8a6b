"""Measures what sparse attention costs in quality and saves in time. See docs/sparse.md."""

from __future__ import annotations

import argparse
import json
from importlib import metadata

from benchmarks import page, peer_environment, results
from benchmarks.sparse import plot

RATIOS = (0.1, 0.2, 0.3, 0.5)
TARGET_RATIO = 0.3
_PAGE = peer_environment.ROOT / "docs" / "sparse.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=("answers", "time"))
    parser.add_argument("--print-only", action="store_true", help="leave the page alone")
    parser.add_argument(
        "--tuning",
        action="store_true",
        help="for work on a method: other passages than the page's, at one ratio, and print only",
    )


def run(args: argparse.Namespace, command: str) -> None:
    """Measures the answers, the time or both, and rewrites the page's tables and plot."""
    # These imports take seconds, which the other parts of the benchmark should not pay.
    import torch

    from benchmarks.sparse import passages, quality, timing

    ratios = [TARGET_RATIO] if args.tuning else RATIOS
    for name in [args.only] if args.only else ["answers", "time"]:
        if name == "answers":
            excerpts = passages.TUNING if args.tuning else passages.REPORTED
            part, measured = quality, quality.measure(excerpts, ratios)
        else:
            cpu = torch.device("cpu")
            part, measured = timing, timing.measure(timing.SHAPES["cpu"], cpu, ratios)
        table, targets = part.table(measured), results.table(part.targets(measured, TARGET_RATIO))
        print(f"\n{table}\n\nAt sparse_ratio {TARGET_RATIO}:\n\n{targets}\n", flush=True)
        if not (args.print_only or args.tuning):
            where = f"{page.machine()} and torch {metadata.version('torch')}"
            page.replace(_PAGE, name, f"{table}\n\n`{command}` on {where}.")
            _plot(part.curves(measured))


def _plot(curves: dict[str, dict[tuple[str, float], float]]) -> None:
    """Redraws the plot. The points are kept in a JSON file, since a run may measure only some."""
    data = _PAGE.with_suffix(".json")
    panels = json.loads(data.read_text()) if data.exists() else {}
    for title, points in curves.items():
        panels[title] = {}
        for (name, ratio), value in points.items():
            panels[title].setdefault(name, {})[f"{ratio:g}"] = round(value, 5)
    data.write_text(json.dumps(panels, indent=2, sort_keys=True) + "\n")
    plot.draw(json.loads(data.read_text()), _PAGE.with_suffix(".png"))
