"""Caches each passage's samples on disk, so that an interrupted run can resume."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

from benchmarks.peer_environment import ROOT

_HOME = ROOT / ".nox" / "sparse"
_CODE = (ROOT / "benchmarks" / "sparse", ROOT / "ucm_adapt" / "sparse")


def cached(inputs: object, measure: Callable[[], Any]) -> Any:
    """Returns the result of `measure`, which must be JSON data, from the cache if possible.

    A result is reused only for the same inputs, source code and library versions.
    """
    code = [path.read_text() for folder in _CODE for path in sorted(folder.glob("*.py"))]
    libraries = [metadata.version(name) for name in ("torch", "transformers")]
    digest = hashlib.sha256(repr((inputs, code, libraries)).encode()).hexdigest()
    path = _HOME / f"{digest[:32]}.json"
    if path.exists():
        print(f"  measured before: {path}", file=sys.stderr)
    else:
        _HOME.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(measure()))
        unfinished.replace(path)
    return json.loads(path.read_text())
