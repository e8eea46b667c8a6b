"""The release-by-module table of `nox -s matrix`, from pytest's reports."""

import re
from collections import Counter
from dataclasses import dataclass
from xml.etree import ElementTree

from packaging.specifiers import SpecifierSet

NOT_NEEDED = "not needed"


@dataclass
class Row:
    requirement: str
    cells: dict[str, str]
    passed: bool


def read(requirement, test_set, report, status, matrix):
    """A test in test_module_NAME.py counts for that module, and any other for the adapter."""
    engine, _, release = requirement.partition("==")
    good, bad = Counter(), Counter()
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        module = re.search(r"test_module_(\w+)", f"{case.get('classname')} {case.get('name')}")
        did_not_pass = any(child.tag in ("failure", "error", "skipped") for child in case)
        (bad if did_not_pass else good)[module[1] if module else "adapter"] += 1

    needed = {"adapter": True} if good["adapter"] or bad["adapter"] or not good else {}
    needed |= {
        name: any(release in SpecifierSet(span) for span in patches.values())
        for name, patches in matrix[engine]["modules"].items()
    }
    cells = {"set": test_set}
    for name, is_needed in needed.items():
        if bad[name]:
            cells[name] = f"{bad[name]} FAILED"
        elif is_needed:
            cells[name] = f"{good[name]} passed" if good[name] else "NOT RUN"
        else:
            cells[name] = f"{NOT_NEEDED}, {good[name]} passed" if good[name] else NOT_NEEDED
    return Row(requirement, cells, status == 0 and not bad and "NOT RUN" not in cells.values())


def table(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    lines = [["release", *columns, "result"]]
    for row in rows:
        cells = [row.cells.get(name, "") for name in columns]
        lines.append([row.requirement, *cells, "ok" if row.passed else "FAILED"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
