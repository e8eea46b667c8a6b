"""Checks vllm-ascend, which replaces much of vLLM, against the release that it was made for."""

import re
from pathlib import Path

from tests.releases.published import ENGINES, fetched
from ucm_adapt.check import projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.findings import Severity
from ucm_adapt.check.source import targets
from ucm_adapt.inputs import read_toml

ASCEND = read_toml(Path(__file__).with_name("ascend.toml"))


def test_only_the_true_breaks_are_reported():
    plugin = projects.plugin(targets.open_plugin(ASCEND["plugin"]), "vllm")
    release = fetched("vllm", ASCEND["release"])
    report = Checker(ENGINES["vllm"], release, plugin).report(hints=False)
    broken = {}
    for finding in report.findings:
        if finding.severity is Severity.BROKEN:
            names = broken.setdefault(finding.path.removeprefix("vllm_ascend/"), set())
            names.add(re.split("[.:]", finding.symbol)[-1])
    assert broken == {path: set(names) for path, names in ASCEND["broken"].items()}
    undecided = sum(finding.severity is Severity.UNDECIDED for finding in report.findings)
    assert undecided <= ASCEND["most_undecided"]
