"""Every release in the matrix passes the check, and `diff` sees the hooks that were added."""

import pytest

from tests.releases.published import ENGINES, RUN, checker, fetched
from ucm_adapt.check import Verdict, findings_text
from ucm_adapt.check.diff.changes import compare
from ucm_adapt.check.findings import ChangeKind


@pytest.mark.parametrize(
    ("engine", "version"), [(e.name, str(v)) for e in ENGINES.values() for v in e.tested]
)
def test_every_tested_release_has_no_finding(engine, version):
    report = checker(fetched(engine, version)).report()
    assert not report.findings, findings_text(report)
    assert report.verdicts["adapter"] is Verdict.TESTED


@pytest.mark.parametrize(
    ("engine", "version"), [(e.name, str(v)) for e in ENGINES.values() for v in e.checked]
)
def test_every_checked_release_fits_and_is_not_called_tested(engine, version):
    report = checker(fetched(engine, version)).report()
    assert not report.findings, findings_text(report)
    assert report.static_only and set(report.verdicts.values()) == {Verdict.FITS}


@pytest.mark.parametrize("engine", RUN.values(), ids=RUN)
def test_diff_lists_the_hooks_that_the_matrix_says_were_added(engine):
    oldest, newest = (fetched(engine.name, engine.tested[i]) for i in (0, -1))
    overridden = [
        {use.symbol for use in checker(release).report().uses if use.role == "overrides"}
        for release in (oldest, newest)
    ]
    changes = compare(checker(oldest), checker(newest)).changes
    new = {c.symbol for c in changes if c.kind in (ChangeKind.ADDED, ChangeKind.MOVED)}
    assert overridden[1] - overridden[0]
    assert overridden[1] - overridden[0] <= new
