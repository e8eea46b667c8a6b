"""Draws each row's margin over its target: plot.py MARGINS.json OUT.png. It needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

MET, MISSED = "#2b7bba", "#d95f02"
TICKS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)


def main(data: str, image: str) -> None:
    parts: dict[str, dict[str, float]] = json.loads(Path(data).read_text())
    heights = [len(margins) + 2 for margins in parts.values()]
    figure = Figure(figsize=(11, 0.24 * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(parts), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for panel, (part, margins) in zip(panels, parts.items(), strict=True):
        values = margins.values()
        bars = panel.barh(
            list(margins),
            [min(max(value, TICKS[0]), TICKS[-1]) - 1 for value in values],
            left=1,
            color=[MET if value >= 1 else MISSED for value in values],
        )
        panel.bar_label(bars, [f"{value:.2f}" for value in values], padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(xscale="log", xlim=(TICKS[0] / 1.6, TICKS[-1] * 1.6))
        panel.set_title(part, loc="left", fontweight="bold")
        panel.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        panel.minorticks_off()
        panel.tick_params(labelsize=8)
        panel.invert_yaxis()
    panels[-1].set_xlabel("Margin over the target: 1 or more meets it")
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
