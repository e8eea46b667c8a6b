"""Presents a launch's verdict as text or JSON."""

from __future__ import annotations

import dataclasses
import json

from ucm_adapt.compat import matrix
from ucm_adapt.log import printable
from ucm_adapt.tools.doctor.model.verdict import Cache, Launch, Outcome, Unit, Verdict
from ucm_adapt.tools.output.units import size_text

_HEADLINES = {
    Outcome.CACHED: "This launch would be cached.",
    Outcome.BYPASSED: "This launch would bypass ucm-adapt.",
    Outcome.REFUSED: "This launch would be refused.",
    Outcome.UNDECIDED: "The doctor could not decide.",
}


def as_text(launch: Launch, verdict: Verdict) -> str:
    release = matrix.installed_release(launch.engine)
    rows = [("launch", f"{launch.model} on {launch.engine} {release}")]
    rows += [("assumed", assumption) for assumption in verdict.assumptions]
    for unit in Unit:
        if caches := [cache for cache in verdict.caches if cache.unit is unit]:
            size = verdict.stored_bytes(unit)
            rows.append((f"a {unit.value}", f"{size_text(size)} ({size:,} bytes) in the store"))
            rows += [("", _cache_text(cache)) for cache in caches]
    rows += [("bypassed", f"a request with {each}") for each in verdict.bypasses]
    for number, line in enumerate(verdict.reason.splitlines()):
        rows.append(("" if number else "because", line))
    lines = [f"{label:10}{printable(text)}" for label, text in rows]
    return "\n".join([*lines, _HEADLINES[verdict.outcome]])


def as_json(launch: Launch, verdict: Verdict) -> str:
    sizes = {f"{unit.value}_bytes": verdict.stored_bytes(unit) for unit in Unit}
    report = {
        "model": launch.model,
        "engine": launch.engine,
        "release": str(matrix.installed_release(launch.engine)),
        "gpu": launch.gpu.name,
        **(sizes if verdict.caches else dict.fromkeys(sizes)),
        **dataclasses.asdict(verdict),
    }
    return json.dumps(report, indent=2)


def _cache_text(cache: Cache) -> str:
    window = f" of {cache.window_tokens:,} tokens" if cache.window_tokens else ""
    stored, on_rank = size_text(round(cache.stored_bytes)), size_text(round(cache.rank_bytes))
    return f"{cache.kind}{window}: {stored}, and {on_rank} on a rank"
