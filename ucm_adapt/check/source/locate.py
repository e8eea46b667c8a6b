"""Asks an interpreter where its packages are, without importing them.

`--python` runs this file in another environment, so it uses the standard library alone.
"""

from __future__ import annotations

import importlib.util
import json
import sys
from importlib import metadata
from typing import Any


def probe(group: str, engines: list[str]) -> dict[str, Any]:
    """The installed engines, and the modules that are registered under the entry point group."""
    found: dict[str, dict[str, str | None]] = {}
    for name in engines:
        if location := _location(name):
            try:
                found[name] = {"location": location, "version": metadata.version(name)}
            except metadata.PackageNotFoundError:
                found[name] = {"location": location, "version": None}
    modules = [
        {"name": e.name, "module": e.module, "location": _location(e.module.partition(".")[0])}
        for e in sorted(metadata.entry_points(group=group), key=lambda e: e.name)
    ]
    return {"prefix": sys.prefix, "engines": found, "modules": modules}


def _location(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    return next(iter(spec.submodule_search_locations or ()), spec.origin)


if __name__ == "__main__":
    sys.path = [entry for entry in sys.path if entry]  # not the working directory
    print(json.dumps(probe(sys.argv[1], sys.argv[2:])))
