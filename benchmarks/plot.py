"""Draws the picture in docs/performance.md: how far each result is from its target."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ucm_adapt.tools.output import plots

TICKS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)


def draw(parts: Mapping[str, Mapping[str, float]], image: Path) -> None:
    """Draws a panel for each part of the benchmark, with a bar for each `Row.margin`."""
    heights = [len(margins) + 2 for margins in parts.values()]
    figure = plots.new_figure(11, 0.24 * sum(heights) + 0.6)
    panels = figure.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for panel, (part, margins) in zip(panels, parts.items(), strict=True):
        values = margins.values()
        # A bar runs from 1 to its margin, and is cut off at the outermost ticks.
        lengths = [min(max(value, TICKS[0]), TICKS[-1]) - 1 for value in values]
        colours = [plots.BLUE if value >= 1 else plots.ORANGE for value in values]
        bars = panel.barh(list(margins), lengths, left=1, color=colours)
        panel.bar_label(bars, [f"{value:.2f}" for value in values], padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(xscale="log", xlim=(TICKS[0] / 1.6, TICKS[-1] * 1.6))
        panel.set_title(part, loc="left", fontweight="bold")
        panel.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        panel.minorticks_off()
        panel.tick_params(labelsize=8)
        panel.invert_yaxis()
    panels[-1].set_xlabel("Margin over the target: 1 or more meets it")
    figure.savefig(image)
