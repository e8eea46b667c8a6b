"""Draws each figure by sparse_ratio: plot.py POINTS.json OUT.png. It needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "ESA": {"color": "#2b7bba", "marker": "o"},
    "GSAOnDevice": {"color": "#d95f02", "marker": "s"},
    "KVStarMultiStep": {"color": "#1b9e77", "marker": "^"},
    "Latest blocks": {"color": "grey", "marker": "x", "linestyle": "--"},
    "Random blocks": {"color": "grey", "marker": "+", "linestyle": ":"},
}


def main(data: str, image: str) -> None:
    titles: dict[str, dict[str, dict[str, float]]] = json.loads(Path(data).read_text())
    figure = Figure(figsize=(4 * len(titles), 3.8), layout="constrained")
    panels = figure.subplots(ncols=len(titles), squeeze=False)[0]
    lines = {}
    for panel, (title, curves) in zip(panels, titles.items(), strict=True):
        for name, points in curves.items():
            if name == "Dense":
                lines[name] = panel.axhline(*points.values(), color="black", linewidth=1)
            else:
                ratios = [float(ratio) for ratio in points]
                (lines[name],) = panel.plot(ratios, list(points.values()), **STYLES[name])
                panel.set_xticks(ratios)
        panel.set(yscale="log") if title.startswith("KL") else panel.set_ylim(0, 1.05)
        panel.set_title(title, fontsize=10)
        panel.set_xlabel("sparse_ratio")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
