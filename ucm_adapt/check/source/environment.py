"""Finds the engines and patch modules that are installed for this interpreter or for another."""

from __future__ import annotations

import inspect
import json
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.source import locate
from ucm_adapt.compat.registry import ENTRY_POINT_GROUP

_TIMEOUT_S = 60


@dataclass(frozen=True)
class Installed:
    """An installed engine: its package's directory, and the version in its metadata."""

    location: Path
    version: str | None


@dataclass(frozen=True)
class Extension:
    """A patch module that another package registers through an entry point."""

    name: str
    module: str
    package: Path


@dataclass(frozen=True)
class Environment:
    """What one Python environment has installed."""

    prefix: str
    engines: dict[str, Installed]
    extensions: tuple[Extension, ...]


def inspect_environment(engines: Iterable[str], python: Path | None = None) -> Environment:
    """Inspect this interpreter, or the interpreter or virtual environment at `python`."""
    names = list(engines)
    answer = _locate_in(python, names) if python else locate.locate(ENTRY_POINT_GROUP, names)
    for entry in answer["modules"]:
        if not entry["location"]:
            raise TargetError(
                f"the patch module {entry['name']} names {entry['module']}, "
                f"which is not installed in {answer['prefix']}"
            )
    return Environment(
        answer["prefix"],
        {n: Installed(Path(e["location"]), e["version"]) for n, e in answer["engines"].items()},
        tuple(Extension(e["name"], e["module"], Path(e["location"])) for e in answer["modules"]),
    )


def _locate_in(python: Path, engines: list[str]) -> dict[str, Any]:
    program = python / "bin" / "python" if python.is_dir() else python
    command = [str(program), "-c", inspect.getsource(locate), ENTRY_POINT_GROUP, *engines]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not answer"
        raise TargetError(f"cannot run {program}: {cause}") from error
    # The answer is the last line, because `sitecustomize` or a .pth file may print first.
    last = result.stdout.strip().rpartition("\n")[2]
    if result.returncode or not last.startswith('{"prefix"'):
        cause = result.stderr.strip().rpartition("\n")[2] or "it gave no answer"
        raise TargetError(f"{program} is not a working Python 3.10 or newer: {cause}")
    answer: dict[str, Any] = json.loads(last)
    return answer
