"""Writes a part's results into docs/performance.md, and redraws the plot of all parts."""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks import peer_environment, plot
from benchmarks.results import Row, table
from ucm_adapt.tools.bench.workload import BenchError


def replace(page: Path, part: str, text: str) -> None:
    """Replaces the text between a page's `<!-- begin PART -->` and `<!-- end PART -->` lines."""
    begin, end = f"<!-- begin {part} -->\n", f"<!-- end {part} -->\n"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise BenchError(f"{page} lacks the lines {begin.strip()} and {end.strip()}")
    page.write_text(f"{before}{begin}{text}\n{end}{after}")


def rewrite(page: Path, part: str, command: str, rows: Sequence[Row]) -> None:
    """Rewrites one part's table, with the command and the machine that gave it."""
    if part == "sglang":
        software = f"SGLang {metadata.version('sglang')}"
    elif part in ("fleet", "network"):
        software = f"vLLM {metadata.version('vllm')}"
    else:
        software = f"vLLM {metadata.version('vllm')} and `{peer_environment.UPSTREAM}`"
    replace(page, part, f"{table(rows)}\n\n`{command}` on {machine()}, {software}.")

    # The plot also shows the parts that did not run now, so all margins are kept in a JSON file.
    data = page.with_suffix(".json")
    margins = json.loads(data.read_text()) if data.exists() else {}
    margins[part] = {
        f"{row.work}, beside {row.baseline}": round(row.margin, 4)
        for row in rows
        if row.margin is not None
    }
    data.write_text(json.dumps(margins, indent=2) + "\n")
    plot.draw(margins, page.with_suffix(".png"))


def machine() -> str:
    """Describes this machine's processor and Python, for the line below a table."""
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"with Python {platform.python_version()}"
    )
