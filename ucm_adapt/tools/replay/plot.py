"""Draws hit ratio against capacity. SVG needs no library, since servers seldom have one."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Mapping
from pathlib import Path

from ucm_adapt.errors import UcmError

Curves = Mapping[str, Mapping[int, float]]

_COLOURS = {"lru": "#d95f02", "learned": "#2b7bba", "optimal": "#666666"}
_BY_MATPLOTLIB = (".png", ".pdf")
_WIDTH, _HEIGHT = 720, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 690, 50, 380
_LABEL_WIDTH = 56


def require_drawable(path: Path) -> None:
    """Says so before a long replay, not after it."""
    suffix = path.suffix.lower()
    if suffix not in (".svg", *_BY_MATPLOTLIB):
        raise UcmError(f'cannot plot to "{path}": expected a name that ends in .svg, .png or .pdf')
    if suffix != ".svg" and importlib.util.find_spec("matplotlib") is None:
        raise UcmError(f'"{path}" needs matplotlib; install it, or plot to an .svg file')
    if not path.parent.is_dir():
        raise UcmError(f'cannot plot to "{path}": its directory does not exist')


def draw(path: Path, curves: Curves, block_tokens: int) -> None:
    label = f"Capacity in blocks of {block_tokens} tokens"
    if path.suffix.lower() in _BY_MATPLOTLIB:
        _with_matplotlib(path, curves, label)
    else:
        path.write_text(_svg(curves, label), encoding="utf-8")


def _with_matplotlib(path: Path, curves: Curves, label: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(_WIDTH / 100, _HEIGHT / 100), layout="constrained")
    axes = figure.subplots()
    for policy, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), "o-", color=_COLOURS[policy], label=policy)
    axes.set(xscale="log", xlabel=label, ylabel="Hit ratio", ylim=(0, None))
    axes.grid(axis="y")
    axes.legend()
    figure.savefig(path)


def _svg(curves: Curves, label: str) -> str:
    capacities = list(next(iter(curves.values())))
    low, high = math.log(capacities[0]) - 0.1, math.log(capacities[-1]) + 0.1
    best = max(max(curve.values()) for curve in curves.values())
    step = next(step for step in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2) if best <= 8 * step)
    steps = max(math.ceil(best / step), 1)

    def x(capacity: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log(capacity) - low) / (high - low), 1)

    def y(ratio: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ratio / (steps * step), 1)

    def text(left: float, top: float, words: str, anchor: str, colour: str = "black") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    shapes = [text((_LEFT + _RIGHT) / 2, _BOTTOM + 44, label, "middle")]
    shapes.append(text(_LEFT - 40, _TOP - 22, "Hit ratio", "start"))
    for ratio in (step * line for line in range(steps + 1)):
        shapes.append(f'<path d="M{_LEFT} {y(ratio)}H{_RIGHT}" stroke="#dddddd"/>')
        shapes.append(text(_LEFT - 8, y(ratio) + 4, f"{ratio:g}", "end"))
    free_from = 0.0
    for capacity in capacities:
        if x(capacity) >= free_from:
            shapes.append(text(x(capacity), _BOTTOM + 20, f"{capacity:,}", "middle"))
            free_from = x(capacity) + _LABEL_WIDTH
    for place, (policy, curve) in enumerate(reversed(list(curves.items()))):
        colour, points = _COLOURS[policy], [(x(c), y(ratio)) for c, ratio in curve.items()]
        corners = " ".join(f"{left},{top}" for left, top in points)
        shapes.append(
            f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        shapes += [
            f'<circle cx="{left}" cy="{top}" r="3" fill="{colour}"/>' for left, top in points
        ]
        shapes.append(text(_RIGHT - 80 * place, _TOP - 22, policy, "end", colour))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
