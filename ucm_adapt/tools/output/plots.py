"""The figure and the colours that the plots of `ucm-adapt replay` and the benchmarks share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, GREY = "#2b7bba", "#d95f02", "#1b9e77", "#666666"


def new_figure(width_inches: float, height_inches: float) -> Figure:
    """Returns a figure with 100 pixels to an inch. It does not use pyplot, so needs no display."""
    from matplotlib.figure import Figure  # The import takes about a second.

    return Figure(figsize=(width_inches, height_inches), dpi=100, layout="constrained")
