"""Finds where the running interpreter's engines and patch modules are, without importing them.

`--python` runs this file's text in another interpreter, so it may use only the standard library.
"""

from __future__ import annotations

import importlib.util
import json
import sys
from importlib import metadata
from typing import Any


def locate(group: str, engines: list[str]) -> dict[str, Any]:
    """Return the installed engines, and the modules that the entry point `group` registers."""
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
    sys.path = [entry for entry in sys.path if entry]  # The empty entry is the working directory.
    print(json.dumps(locate(sys.argv[1], sys.argv[2:])))
