"""Patches, variants, and the verdicts that follow from the matrix."""

import pytest

from tests.unit.check.synthetic import finding_lines, write
from ucm_adapt.check import Verdict
from ucm_adapt.check.source.environment import Extension
from ucm_adapt.errors import MatrixError

PATCH = """
from ucm_adapt.compat.patch import patch
MODULE = "motor.core"

@patch(f"{MODULE}:Scheduler.fail")
def recover(wrapped, self, blocks):
    self.running
    return wrapped(retry=True).done

@patch("other_engine:Thing.gone")
def elsewhere(wrapped): ...
"""
RANGE = 'modules.recovery.recover = ">=2"'


def scheduler(method="def fail(self, why, blocks, retry=False) -> Result: ...", field="running"):
    return f"class Result:\n done: bool\nclass Scheduler:\n {field}: list\n {method}"


def check(workspace, engine, table=RANGE, **options):
    return workspace.ours(engine, patches={"recovery": PATCH}, table=table, **options)


@pytest.mark.parametrize(
    ("version", "verdict"),
    [
        ("1.0", Verdict.NOT_NEEDED),
        ("2.0", Verdict.TESTED),
        ("2.0+cu130", Verdict.TESTED),
        ("2.0rc1", Verdict.FITS),
        ("3.0", Verdict.FITS),
    ],
)
def test_the_matrix_decides_the_verdict(workspace, version, verdict):
    report = check(workspace, scheduler(), version=version)
    assert report.verdicts["recovery"] is verdict
    assert report.fits


def test_a_tested_release_can_be_broken_in_one_module(workspace):
    assert check(workspace, "").verdicts == {"adapter": Verdict.TESTED, "recovery": Verdict.BROKEN}


def test_a_release_below_the_range_is_refused(workspace):
    report = check(workspace, scheduler(), version="0.9")
    assert report.is_broken
    assert "older than 1.0" in report.refusal


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (scheduler("pass"), "attribute gone: Scheduler.fail"),
        (scheduler("def __getattr__(self, name): ..."), "attribute gone: Scheduler.fail"),
        (
            scheduler("def fail(self, ids, retry) -> Result: ..."),
            "parameter removed: Scheduler.fail",
        ),
        (scheduler("def fail(self, blocks) -> Result: ..."), "parameter removed: Scheduler.fail"),
        (
            scheduler("async def fail(self, blocks, retry) -> Result: ..."),
            "became async: Scheduler.fail",
        ),
        (scheduler("fail: int"), "became a property: Scheduler.fail"),
        (scheduler(field="waiting"), "attribute gone: Scheduler.running"),
        (scheduler().replace("done", "over"), "attribute gone: Result.done"),
    ],
)
def test_a_patch_is_checked_against_its_target(workspace, engine, expected):
    assert finding_lines(check(workspace, engine)) == [f"broken: {expected}"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (f'{RANGE}\nmodules.recovery.ghost = ">=1"', "'ghost' needs both a patch and a range"),
        ("modules.recovery = {}", "'recover' needs both a patch and a range"),
        ('modules.absent.x = ">=1"', r"there is no patches/absent\.py"),
        ("", r"patches/recovery\.py patches motor, .* add \[motor\.modules\.recovery\]"),
        (f'{RANGE}\nvariants.blocks = ">=1"', r"variants\.blocks: no function, class or"),
    ],
)
def test_a_matrix_that_disagrees_with_the_code_is_an_error(workspace, table, message):
    with pytest.raises(MatrixError, match=message):
        check(workspace, scheduler(), table)


def test_a_file_that_patches_only_another_engine_needs_no_entry(workspace):
    assert workspace.ours("", patches={"recovery": PATCH.replace("motor.core", "other.core")}).fits


VARIANTS = """
from ucm_adapt.compat.matrix import variant
if TYPE_CHECKING:
    from motor.core import Old

def before(spec: Old):
    from motor.core import legacy

def after():
    from motor.core import modern

chosen = variant("motor", before, after)
"""


def test_a_variant_and_its_imports_are_checked_only_within_its_range(workspace):
    table = 'variants = {before = "<2", after = ">=2"}'
    assert finding_lines(workspace.ours("", VARIANTS, table=table)) == ["broken: name gone: modern"]
    older = workspace.ours("", VARIANTS, table=table, version="1.0")
    assert finding_lines(older) == ["broken: name gone: Old", "broken: name gone: legacy"]


@pytest.mark.parametrize("ranges", ['before = "<2", after = ">2"', 'before = "<=2", after = ">=2"'])
def test_a_gap_or_an_overlap_between_variants_is_a_finding(workspace, ranges):
    report = workspace.ours("Old = legacy = modern = 1", VARIANTS, table=f"variants = {{{ranges}}}")
    assert finding_lines(report) == ["broken: no single variant: motor"]


def test_another_packages_module_is_checked_with_what_it_imports(workspace, tmp_path):
    ranges = 'RANGES = {"motor": {"recover": ">=2"}}\nfrom . import tools\n'
    files = {"__init__.py": "", "fix.py": PATCH + ranges, "tools.py": "from motor.core import tool"}
    extensions = [Extension("theirs", "extra.fix", write(tmp_path / "extra", files))]
    fitting = workspace.ours(f"{scheduler()}\ntool = 1", extensions=extensions)
    assert fitting.verdicts["theirs"] is Verdict.FITS
    (finding,) = workspace.ours(scheduler(), extensions=extensions).findings
    assert finding.path == "extra/tools.py"


def test_ranges_that_cannot_be_read_are_an_error(workspace, tmp_path):
    package = write(tmp_path / "extra", {"__init__.py": "RANGES = compute()"})
    with pytest.raises(MatrixError, match="literal RANGES"):
        workspace.ours("", extensions=[Extension("theirs", "extra", package)])
