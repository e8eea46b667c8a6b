"""Resolving modules and names through imports and re-exports, and when that is undecided."""

import pytest

from tests.unit.check.synthetic import finding_lines
from ucm_adapt.check import Verdict

IMPORT = "from motor.core import Pool"


@pytest.mark.parametrize(
    "core",
    [
        "class Pool: ...",
        "from motor.pool import Pool",
        "from .pool import Pool as Pool",
        "from .pool import *",
        "from . import pool\nPool = pool.Pool",
        "try:\n from .nowhere import Pool\nexcept ImportError:\n from .pool import Pool",
        "if TYPE_CHECKING:\n from .pool import Pool\ndef __getattr__(name): ...",
        "class Pool[T]:\n def f[U](self, x: U): return f'{x['a']}'",
        "\ufeffclass Pool:\r\n\tpass\r\n",
        "x = = 1\nclass Pool: ...",
    ],
)
def test_a_name_is_found_however_it_is_bound(workspace, core):
    report = workspace.ours({"core.py": core, "pool.py": "class Pool: ..."}, IMPORT)
    assert report.verdicts == {"adapter": Verdict.TESTED}


@pytest.mark.parametrize(
    "core",
    [
        "",
        "# class Pool: ...\n'class Pool: ...'",
        "def f():\n class Pool: ...",
        "if TYPE_CHECKING:\n from .pool import Pool",
        "from .core import Pool",
        "from .core import *",
        "other.Pool = 1",
    ],
)
def test_a_lookalike_is_not_the_name(workspace, core):
    report = workspace.ours({"core.py": core, "pool.py": "class Pool: ..."}, IMPORT)
    assert finding_lines(report) == ["broken: name gone: Pool"]


def test_a_finding_has_our_line_and_the_new_module(workspace):
    engine = {"core.py": "class Block: ...", "pools/base.py": "class Pool: ..."}
    (finding,) = workspace.ours(
        engine, "\n# a\nfrom motor.core import (\n Block,\n Pool,\n)"
    ).findings
    assert (finding.path, finding.line) == ("ucm_adapt/motor/__init__.py", 4)
    assert finding.moved_to == ("motor.pools.base:Pool",)


def test_a_gone_module_suggests_one_of_the_same_name(workspace):
    (finding,) = workspace.ours({"v2/core.py": ""}, "import motor.core").findings
    assert (finding.kind, finding.moved_to) == ("module gone", ("motor.v2.core",))


def test_a_modules_attributes_are_names_too(workspace):
    report = workspace.ours("A = 1", "import motor.core as c\nfrom motor import core\nc.A, core.B")
    assert finding_lines(report) == ["broken: name gone: B"]


@pytest.mark.parametrize(
    ("engine", "kind"),
    [
        ({"core.py": "def __getattr__(name): ..."}, "dynamic lookup"),
        ({"core.py": "from elsewhere import *"}, "dynamic lookup"),
        ({"core.abi3.so": ""}, "compiled module"),
        ({"core.py": "from .fast import Pool", "fast.so": ""}, "compiled module"),
        ({"core.py": "class Pool: (\n"}, "unreadable source"),
    ],
)
def test_what_the_source_does_not_show_is_undecided(workspace, engine, kind):
    report = workspace.ours(engine, IMPORT)
    assert [finding.kind for finding in report.findings] == [kind]
    assert report.verdicts == {"adapter": Verdict.UNDECIDED}
    assert not report.fits


def test_our_annotation_imports_are_part_of_the_contract(workspace):
    adapter = f"if TYPE_CHECKING:\n {IMPORT}\ndef f(pool: 'list[Pool]'): ..."
    assert finding_lines(workspace.ours("", adapter)) == ["broken: name gone: Pool"]


def test_the_engine_is_never_run(workspace, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Pool: ..."
    assert workspace.ours({"__init__.py": trap, "core.py": trap}, IMPORT).fits
    assert not (tmp_path / "ran").exists()
