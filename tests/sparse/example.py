"""The method that docs/sparse.md gives as an example, as an installed package."""

import re
from pathlib import Path

_MANUAL = (Path(__file__).parents[2] / "docs" / "sparse.md").read_text()
(_SOURCE,) = re.findall(r"```python\n(.*?)```", _MANUAL, re.DOTALL)
((_GROUP, NAME, _MODULE, _CLASS),) = re.findall(
    r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(\w+):(\w+)"', _MANUAL
)


def install(directory):
    """Returns the directory, for the import path."""
    record = directory / "example-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: example\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[{_GROUP}]\n{NAME} = {_MODULE}:{_CLASS}\n")
    (directory / f"{_MODULE}.py").write_text(_SOURCE)
    return directory


def method():
    exec(_SOURCE, names := {})
    return names[_CLASS]()
