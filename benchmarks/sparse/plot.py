"""Draws the picture in docs/sparse.md: each measure of each method against `sparse_ratio`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ucm_adapt.tools.output import plots

STYLES = {
    "ESA": {"color": plots.BLUE, "marker": "o"},
    "GSAOnDevice": {"color": plots.ORANGE, "marker": "s"},
    "KVStarMultiStep": {"color": plots.GREEN, "marker": "^"},
    "Latest blocks": {"color": plots.GREY, "marker": "x", "linestyle": "--"},
    "Random blocks": {"color": plots.GREY, "marker": "+", "linestyle": ":"},
}


def draw(measures: Mapping[str, Mapping[str, Mapping[str, float]]], image: Path) -> None:
    """Draws a panel for each measure. `measures[title][method][ratio]` is one point."""
    figure = plots.new_figure(4 * len(measures), 3.8)
    panels = figure.subplots(ncols=len(measures), squeeze=False)[0]
    lines = {}
    for panel, (title, curves) in zip(panels, measures.items(), strict=True):
        for name, points in curves.items():
            if name == "Dense":
                lines[name] = panel.axhline(*points.values(), color="black", linewidth=1)
            else:
                ratios = [float(ratio) for ratio in points]
                (lines[name],) = panel.plot(ratios, list(points.values()), **STYLES[name])
                panel.set_xticks(ratios)
        if title.startswith("KL"):
            panel.set_yscale("log")
        else:
            panel.set_ylim(0, 1.05)
        panel.set_title(title, fontsize=10)
        panel.set_xlabel("sparse_ratio")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.savefig(image)
