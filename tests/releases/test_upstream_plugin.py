"""Checks Unified Cache Manager's wheel, whose known breaks are listed in upstream.toml."""

import fnmatch
import re
from pathlib import Path

import pytest

from tests.releases.published import ENGINES, fetched
from ucm_adapt.check import projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.findings import Severity
from ucm_adapt.check.source import targets
from ucm_adapt.compat import matrix
from ucm_adapt.inputs import read_toml

UPSTREAM = read_toml(Path(__file__).with_name("upstream.toml"))
ENGINE = ENGINES[UPSTREAM["engine"]]


@pytest.fixture(scope="module")
def plugin():
    return projects.plugin(targets.open_plugin(UPSTREAM["plugin"]), ENGINE.name)


@pytest.mark.parametrize("version", UPSTREAM["releases"])
def test_exactly_the_known_breaks_are_found(plugin, version):
    release = fetched(ENGINE.name, version)
    report = Checker(ENGINE, release, plugin).report(hints=False)
    broken = {
        re.split("[.:]", finding.symbol)[-1]
        for finding in report.findings
        if finding.severity is Severity.BROKEN
        and not fnmatch.fnmatch(finding.path, UPSTREAM["for_one_release"])
    }
    known = matrix.parse_ranges(UPSTREAM["broken"], "broken")
    assert broken == set(matrix.selected(known, release.version))
