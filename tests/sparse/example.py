"""Reads the example method from docs/sparse.md, so that the tests run what the manual shows."""

import re
from pathlib import Path

_MANUAL = (Path(__file__).parents[2] / "docs" / "sparse.md").read_text()
(_SOURCE,) = re.findall(r"```python\n(.*?)```", _MANUAL, re.DOTALL)
((_GROUP, NAME, _MODULE, _CLASS),) = re.findall(
    r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(\w+):(\w+)"', _MANUAL
)


def install(directory):
    """Writes the example as an installed package, and returns the directory for the import path."""
    record = directory / "example-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: example\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[{_GROUP}]\n{NAME} = {_MODULE}:{_CLASS}\n")
    (directory / f"{_MODULE}.py").write_text(_SOURCE)
    return directory


def method():
    """Returns an instance of the example, without installing it."""
    exec(_SOURCE, names := {})
    return names[_CLASS]()
