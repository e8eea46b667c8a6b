"""A source that is huge, endless, deeply nested or not text gets an answer, and never a crash."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.unit.check.synthetic import finding_lines, write, write_wheel
from ucm_adapt.check import limits, projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.source import targets
from ucm_adapt.compat import matrix

ENGINE = "class Pool:\n size: int"
HEAD = "from motor.core import Pool\n"
UNREADABLE = ["undecided: unreadable source: motor"]
DEEP = {
    "attributes": lambda n: "a" + ".b" * n,
    "calls": lambda n: "a" + "()" * n,
    "subscripts": lambda n: "a" + "[0]" * n,
    "sums": lambda n: "a" + " + a" * n,
    "conjunctions": lambda n: "a" + " and a" * n,
    "negations": lambda n: "not " * n + "a",
    "signs": lambda n: "-" * n + "a",
    "conditionals": lambda n: "a if a else " * n + "a",
    "lambdas": lambda n: "lambda a, b: " * n + "a",
    "loops": lambda n: "[a " + "for a, b in a " * n + "]",
    "strings": lambda n: "'a' " * n,
    "lists": lambda n: "[" * n + "]" * n,
    "mappings": lambda n: "{1: " * (n // 2) + "1" + "}" * (n // 2),
    "chains in brackets": lambda n: "(" * (n // 10) + "a" + (")" + ".b" * 9) * (n // 10),
    "fields": lambda n: "f'{a" + ".b" * n + "}'",
    "quoted annotations": lambda n: "x: 'a" + ".b" * n + "'",
    "targets": lambda n: "a" + ".b" * n + " = 1",
}


def check(workspace, root):
    project = projects.plugin(targets.open_plugin(str(root)), "motor")
    return Checker(matrix.Engine("motor", (), {}, {}), workspace.release(ENGINE), project).report()


def test_a_chain_of_50_000_attributes_is_undecided(tmp_path):
    """This runs in a subprocess, because the failure would be a segmentation fault."""
    write(tmp_path, {"vllm/__init__.py": "", "addon/a.py": "import vllm\nvllm" + ".a" * 50_000})
    release = matrix.load()["vllm"].tested[-1]
    arguments = ["check", tmp_path, f"--release={release}", "--plugin", tmp_path / "addon"]
    program = "import sys; from ucm_adapt.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert done.returncode == 2, done.stderr
    assert b"undecided: unreadable source" in done.stdout and b"the limit" in done.stdout


@pytest.mark.parametrize("nested", DEEP.values(), ids=DEEP)
def test_each_kind_of_nesting_is_read_below_the_limit_and_refused_above(workspace, nested):
    depth = limits.EXPRESSION_DEPTH
    report = workspace.plugin(
        ENGINE, f"{HEAD}{nested(depth - 20)}\n{nested(depth + 20)}\nPool.gone"
    )
    assert [(f.line, f.severity) for f in report.findings] == [(3, "undecided"), (4, "broken")]
    assert f"over {depth} levels" in report.findings[0].detail


def test_a_long_flat_statement_is_not_deep(workspace):
    entries = ", ".join(f"'{i}': a.b({i}, -1)" for i in range(1000))
    assert workspace.plugin(ENGINE, f"{HEAD}x = {{{entries}}}\nf'{'word. ' * 1000}'").findings == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("#" * (limits.FILE_BYTES + 1), "over 4 MiB"),
        ("a\n" * limits.FILE_STATEMENTS, "over 50,000 statements"),
        ("[" + "a," * limits.STATEMENT_TOKENS + "]", "over 100,000 tokens"),
        ("".join(f"{' ' * i}if a:\n" for i in range(200)), "over 100 nested blocks"),
        ("f'{" * 10_000, "nested too deeply"),
        ("x: '" + "a," * 10_000 + "'", "over 10,000 characters"),
        ("x = 1\0", "cannot parse"),
        ("getattr(Pool, '\\UFFFFFFFF')", "cannot parse"),
        ("a[" + "9" * 5000 + "]", "not valid"),
        ("x0\n" + "".join(f"x{i} = x{i + 1}\n" for i in range(2000)), "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_source_past_a_limit_is_undecided_and_says_why(workspace, source, reason):
    report = workspace.plugin(ENGINE, HEAD + source)
    assert finding_lines(report) == UNREADABLE and reason in report.findings[0].detail


@pytest.mark.parametrize(
    "data",
    [
        b"x = '\xff'",
        "x = 1".encode("utf-16"),
        b"# coding: nonesuch\n",
        b"# coding: hex\n",
        b"# coding: unicode_escape\nx = '\\ud800'",
    ],
)
def test_a_source_that_is_no_text_is_undecided(workspace, tmp_path, data):
    (write(tmp_path / "addon", {"a.py": HEAD}) / "b.py").write_bytes(data)
    assert finding_lines(check(workspace, tmp_path / "addon")) == UNREADABLE


def test_a_value_that_doubles_with_each_line_is_dropped(workspace):
    report = workspace.plugin(
        ENGINE, HEAD + "a = Pool()\n" + "a = (a, a)\n" * 100 + "[a]\nPool.gone"
    )
    assert finding_lines(report) == ["broken: attribute gone: Pool.gone"]


def test_inference_that_would_take_exponential_time_stops_at_the_limit(workspace, monkeypatch):
    monkeypatch.setattr(limits, "MODULE_STEPS", 5000)
    aliases = "".join(f"A{i + 1} = tuple[{f'A{i}, ' * 20}]\n" for i in range(8))
    report = workspace.plugin(ENGINE, {"a.py": f"A0 = int\n{aliases}x: A8", "b.py": HEAD})
    assert report.verdicts == {"a": "undecided", "b": "fits"}
    assert "over 5,000 steps" in report.findings[0].detail


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path: path.symlink_to(path), "symbolic links"),
    ],
)
def test_a_file_that_never_ends_is_refused(workspace, tmp_path, make, reason):
    make(write(tmp_path / "addon", {"a.py": HEAD}) / "b.py")
    with pytest.raises(TargetError, match=rf"cannot read b\.py: .*{reason}"):
        check(workspace, tmp_path / "addon")


def test_a_device_is_no_target():
    with pytest.raises(TargetError, match="neither a regular file nor a directory"):
        targets.open_plugin("/dev/zero")


def test_metadata_that_never_ends_is_refused(tmp_path):
    write(tmp_path, {"motor/__init__.py": "", "motor-1.0.dist-info/WHEEL": ""})
    os.mkfifo(tmp_path / "motor-1.0.dist-info/METADATA")
    with pytest.raises(TargetError, match="not a regular file"):
        targets.open_release(str(tmp_path), ["motor"])


def test_a_directory_that_links_to_itself_is_read_once(workspace, tmp_path):
    (write(tmp_path / "addon", {"a.py": HEAD}) / "again").symlink_to(".")
    assert check(workspace, tmp_path / "addon").verdicts == {"a": "fits"}


def test_a_wheels_member_is_unpacked_only_up_to_the_limit(workspace, tmp_path):
    wheel = write_wheel(tmp_path / "addon.whl", {}, "addon")
    with zipfile.ZipFile(wheel, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.py", "#" * 2 * limits.FILE_BYTES)
    assert len(targets.open_plugin(str(wheel))["a"].data) == limits.FILE_BYTES + 1
    assert finding_lines(check(workspace, wheel)) == UNREADABLE


@pytest.mark.parametrize(("limit", "reason"), [("MAX_FILES", "files"), ("MAX_BYTES", "of Python")])
def test_too_much_in_all_is_refused(tmp_path, monkeypatch, limit, reason):
    files = {f"{name}.py": HEAD for name in "abc"}
    monkeypatch.setattr(limits, limit, 2)
    for target in write(tmp_path / "addon", files), write_wheel(tmp_path / "addon.whl", files):
        with pytest.raises(TargetError, match=f"{reason}, the limit"):
            targets.open_plugin(str(target))
