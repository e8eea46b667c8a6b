"""Draws each policy's hit ratio against capacity, for `ucm-adapt replay --plot`."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree import ElementTree

from ucm_adapt.errors import UcmError
from ucm_adapt.tools.output import plots

# For each policy, the hit ratio at each capacity.
Curves = Mapping[str, Mapping[int, float]]

_COLOURS = {"lru": plots.ORANGE, "learned": plots.BLUE, "optimal": plots.GREY}
_FORMATS = (".svg", ".png", ".pdf")
_SVG = "http://www.w3.org/2000/svg"


def require_drawable(path: Path) -> None:
    """Raises `UcmError` if `draw` would fail, so that the user hears before a long replay."""
    if path.suffix.lower() not in _FORMATS:
        raise UcmError(f'cannot plot to "{path}": expected a name that ends in .svg, .png or .pdf')
    if not path.parent.is_dir():
        raise UcmError(f'cannot plot to "{path}": its directory does not exist')
    # matplotlib is a required dependency, but an installation with `--no-deps` may lack it.
    if importlib.util.find_spec("matplotlib") is None:
        raise UcmError(f'"{path}" needs matplotlib; install it')


def draw(path: Path, curves: Curves, block_tokens: int) -> None:
    """Writes the plot in the format that the suffix of `path` names."""
    figure = plots.new_figure(7.2, 4.4)
    axes = figure.subplots()
    for policy, curve in curves.items():
        capacities, ratios = [float(capacity) for capacity in curve], list(curve.values())
        axes.plot(capacities, ratios, "o-", color=_COLOURS[policy], label=policy, gid=policy)
    axes.set(xscale="log", xlabel=f"Capacity in blocks of {block_tokens} tokens")
    axes.set(ylabel="Hit ratio", ylim=(0, None))
    ticks = sorted({capacity for curve in curves.values() for capacity in curve})
    axes.set_xticks(list(map(float, ticks)), [f"{tick:,}" for tick in ticks], rotation=45)
    axes.minorticks_off()
    axes.grid(axis="y")
    figure.legend(loc="outside upper right", ncols=len(curves), frameon=False)
    figure.savefig(path)
    if path.suffix.lower() == ".svg":
        _rewrite_curves_as_polylines(path, reversed(list(curves)))


def _rewrite_curves_as_polylines(path: Path, policies: Iterable[str]) -> None:
    """Keeps the released structure of the SVG file, so that a script can read the curves back.

    In that structure each curve is a `<polyline>` directly below the root, and the last policy
    comes first. matplotlib draws the same points as a `<path>` within nested groups.
    """
    ElementTree.register_namespace("", _SVG)
    ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
    document = ElementTree.parse(path)
    for policy in policies:
        (group,) = document.findall(f".//*[@id='{policy}']")
        (line,) = group.findall("{*}path")
        group.remove(line)
        points = " ".join(f"{x},{y}" for x, y in re.findall(r"[ML] (\S+) (\S+)", line.attrib["d"]))
        attributes = {"points": points, "style": line.attrib["style"]}
        ElementTree.SubElement(document.getroot(), f"{{{_SVG}}}polyline", attributes)
    document.write(path, encoding="utf-8", xml_declaration=True)
