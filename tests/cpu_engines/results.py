"""Builds the table that `nox -s matrix` prints, of each release's results by patch module."""

import re
from collections import Counter
from dataclasses import dataclass
from xml.etree import ElementTree

from packaging.specifiers import SpecifierSet

NOT_NEEDED = "not needed"


@dataclass
class Row:
    """The results of one engine release, with a cell for each column."""

    requirement: str
    cells: dict[str, str]
    passed: bool


def read(requirement, test_set, report, status, matrix):
    """Reads pytest's JUnit `report` of one release, whose exit status was `status`.

    A test in test_module_NAME.py counts for the patch module NAME, and any other test counts for
    the adapter. A skipped test counts as failed, and so does a needed module that has no test.
    """
    engine, _, release = requirement.partition("==")
    passed, failed = Counter(), Counter()
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        module = re.search(r"test_module_(\w+)", f"{case.get('classname')} {case.get('name')}")
        did_not_pass = any(child.tag in ("failure", "error", "skipped") for child in case)
        counts = failed if did_not_pass else passed
        counts[module[1] if module else "adapter"] += 1

    needed = {"adapter": True} if passed["adapter"] or failed["adapter"] or not passed else {}
    needed |= {
        name: any(release in SpecifierSet(specifier) for specifier in patches.values())
        for name, patches in matrix[engine]["modules"].items()
    }
    cells = {"set": test_set}
    for name, is_needed in needed.items():
        if failed[name]:
            cells[name] = f"{failed[name]} FAILED"
        elif is_needed:
            cells[name] = f"{passed[name]} passed" if passed[name] else "NOT RUN"
        else:
            cells[name] = f"{NOT_NEEDED}, {passed[name]} passed" if passed[name] else NOT_NEEDED
    return Row(requirement, cells, status == 0 and not failed and "NOT RUN" not in cells.values())


def table(rows):
    """Pads the columns by hand, since nox runs this without the project's dependencies."""
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    lines = [["release", *columns, "result"]]
    for row in rows:
        cells = [row.cells.get(name, "") for name in columns]
        lines.append([row.requirement, *cells, "ok" if row.passed else "FAILED"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
