"""What sparse attention costs in answers, and saves in time. docs/sparse.md has the method."""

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
    """Imports are late, since they take seconds."""
    import torch

    from benchmarks.sparse import passages, quality, timing

    ratios = [TARGET_RATIO] if args.tuning else RATIOS
    for name in [args.only] if args.only else ["answers", "time"]:
        if name == "answers":
            stretches = passages.TUNING if args.tuning else passages.REPORTED
            part, figures = quality, quality.measure(stretches, ratios)
        else:
            cpu = torch.device("cpu")
            part, figures = timing, timing.measure(timing.SHAPES["cpu"], cpu, ratios)
        table, targets = part.table(figures), results.table(part.targets(figures, TARGET_RATIO))
        print(f"\n{table}\n\nAt sparse_ratio {TARGET_RATIO}:\n\n{targets}\n", flush=True)
        if not (args.print_only or args.tuning):
            where = f"{page.machine()} and torch {metadata.version('torch')}"
            page.replace(_PAGE, name, f"{table}\n\n`{command}` on {where}.")
            _plot(part.curves(figures))


def _plot(curves: dict[str, dict[tuple[str, float], float]]) -> None:
    """It shows the other part too, so the points are kept beside it."""
    data = _PAGE.with_suffix(".json")
    panels = json.loads(data.read_text()) if data.exists() else {}
    for title, points in curves.items():
        panels[title] = {}
        for (name, ratio), value in points.items():
            panels[title].setdefault(name, {})[f"{ratio:g}"] = round(value, 5)
    data.write_text(json.dumps(panels, indent=2, sort_keys=True) + "\n")
    plot.draw(json.loads(data.read_text()), _PAGE.with_suffix(".png"))
