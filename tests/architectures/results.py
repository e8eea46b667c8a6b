"""Keeps each architecture's result, so that a sweep can be resumed or repeated in part."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".nox" / "architectures"
OUTCOMES = MATCHED, REFUSED, COULD_NOT_RUN, FAILED = "matched", "refused", "could not run", "failed"


def file_of(architecture):
    return HOME / architecture / "result.json"


def write(architecture, result):
    file_of(architecture).write_text(json.dumps(result, indent=1) + "\n")


def read(architectures):
    """Map each architecture to its saved result. One that has no result is left out."""
    return {
        name: json.loads(file_of(name).read_text())
        for name in architectures
        if file_of(name).exists()
    }
