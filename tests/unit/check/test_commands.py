"""The `check` and `diff` commands, and the function that the start-up gate calls."""

import json
import os
import subprocess
import sys
from importlib import metadata
from unittest import mock

import pytest

from tests.unit.check.synthetic import write, write_wheel
from ucm_adapt import cli
from ucm_adapt.check import check_installed, findings_text
from ucm_adapt.compat import matrix

CORES = {"2.0": "def free(): ...", "3.0": "def free_all(): ...", "4.0": "def __getattr__(n): ..."}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command on the plugin `addon`, in a directory with wheels such as `2.0.whl`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(metadata, "version", lambda name: "0")  # ucm-adapt may not be installed.
    write(tmp_path, {"matrix.toml": 'motor.tested = ["2.0"]', "bad.toml": "motor.tested = 2"})
    write(tmp_path, {"addon/__init__.py": "from motor.core import free\nfree()"})
    for version, core in CORES.items():
        files = {"motor/__init__.py": "", "motor/core.py": core}
        write_wheel(tmp_path / f"{version}.whl", files, version=version)

    def run(command, *arguments):
        status = cli.main([command, "--matrix=matrix.toml", "--plugin=addon", *arguments])
        return status, *capsys.readouterr()

    return run


def test_text_has_a_table_and_then_the_findings(run):
    assert run("check", "2.0.whl", "3.0.whl") == (
        1,
        "motor  addon\n"
        "2.0    fits\n"
        "3.0    broken\n"
        "\n"
        "motor 3.0 (3.0.whl): 1 broken\n"
        "  addon/__init__.py:1: broken: name gone: motor.core:free\n"
        "      the module has no such name; probably now motor.core:free_all\n",
        "",
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["2.0.whl"], 0, ""),
        (["3.0.whl", "4.0.whl"], 1, ""),
        (["2.0.whl", "4.0.whl"], 2, "cannot decide whether motor 4.0 fits"),
        ([], 2, "no engine (motor) is installed"),
        (["x" * 300], 2, "x" * 300),
        (["matrix.toml"], 2, "is not a wheel"),
        (["2.0.whl", "--matrix=bad.toml"], 2, "motor.tested: expected a list"),
        (["2.0.whl", "3.0.whl", "--release=2"], 2, "exactly one TARGET"),
        (["2.0.whl", "--release=new"], 2, "'new' is not a version"),
    ],
)
def test_the_exit_status_comes_with_its_cause(run, arguments, status, cause):
    actual, _, error = run("check", *arguments)
    assert (actual, bool(error)) == (status, bool(cause))
    assert cause in error


def test_a_reader_that_leaves_early_gets_neither_a_traceback_nor_a_verdict(run):
    reader, writer = os.pipe()
    os.close(reader)
    code = "import sys, ucm_adapt.cli as c; c.metadata.version = str; sys.exit(c.main())"
    arguments = ["check", "2.0.whl", "--matrix=matrix.toml", "--plugin=addon", "--format=json"]
    path = {"PYTHONPATH": os.path.dirname(os.path.dirname(cli.__path__[0]))}
    with open(writer, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, "-c", code, *arguments],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | path,
        )
    assert (result.returncode, result.stderr) == (141, b"")


def test_diff_names_the_option_for_the_release_that_states_no_version(run, tmp_path):
    write(tmp_path / "old/motor", {"__init__.py": "", "core.py": CORES["2.0"]})
    assert "name it with --old-release" in run("diff", "old", "3.0.whl")[2]
    assert "-def free():" in run("diff", "old", "3.0.whl", "--old-release=2.0")[1]


def test_all_takes_the_tested_releases(run, tmp_path, monkeypatch):
    monkeypatch.setenv("UCM_SOURCE_CACHE", str(tmp_path))
    (tmp_path / "2.0.whl").rename(tmp_path / "motor-2.0.zip")
    assert run("check", "--all")[:2] == (0, "motor  addon\n2.0    fits\n")


def test_an_engine_that_is_never_run_is_labelled_and_a_plugin_need_not_use_it(run, tmp_path):
    write(tmp_path, {"static.toml": 'motor.checked = ["2.0"]'})
    for view in ("text", "markdown"):
        status, shown, _ = run("check", "2.0.whl", "--matrix=static.toml", f"--format={view}")
        assert status == 0 and "motor (static check only)" in shown
    shown = run("check", "2.0.whl", "--matrix=static.toml", "--format=json")[1]
    assert json.loads(shown)["releases"][0]["static_only"]

    write(tmp_path, {"both.toml": 'motor.tested = ["2.0"]\ntrailer.checked = ["1.0"]'})
    (tmp_path / "2.0.whl").rename(tmp_path / "motor-2.0.zip")
    with mock.patch.dict(os.environ, UCM_SOURCE_CACHE=str(tmp_path), PIP_NO_INDEX="1"):
        assert run("check", "--all", "--matrix=both.toml")[:2] == (0, "motor  addon\n2.0    fits\n")


def test_json_holds_the_findings_and_the_contract(run):
    fitting, broken = json.loads(run("check", "2.0.whl", "3.0.whl", "--format=json")[1])["releases"]
    use = {"symbol": "motor.core:free", "role": "calls", "path": "addon/__init__.py", "line": 2}
    assert use in fitting["modules"][0]["uses"]
    assert (fitting["fits"], broken["fits"]) == (True, False)
    assert broken["modules"][0]["findings"][0]["kind"] == "name gone"


def test_a_plugins_text_stays_text(run, tmp_path):
    write(tmp_path, {"addon/bad.py": "x = = '<b>|[a](b)\x1b[2J'"})
    markdown = run("check", "2.0.whl", "--format=markdown")[1]
    assert r"'\<b\>\|\[a\](b)\\x1b\[2J'" in markdown
    assert "\x1b" not in markdown + run("check", "2.0.whl")[1]


@pytest.mark.parametrize("view", ["text", "markdown", "json"])
def test_diff_shows_what_the_code_lost(run, view):
    status, shown, _ = run("diff", "2.0.whl", "3.0.whl", f"--format={view}")
    assert status == 0
    assert "removed" in shown
    assert "-def free():" in shown


@pytest.mark.parametrize("view", ["text", "markdown"])
def test_diff_leads_with_the_summary_and_can_stop_there(run, view):
    arguments = "diff", "2.0.whl", "3.0.whl", f"--format={view}"
    status, summary, _ = run(*arguments, "--summary")
    assert status == 0
    assert "free (we call)" in summary and "def free" not in summary
    assert run(*arguments)[1].startswith(summary)


def test_diff_as_json_holds_the_summary_beside_the_changes(run):
    arguments = "diff", "2.0.whl", "3.0.whl", "--format=json"
    shown = json.loads(run(*arguments)[1])
    (change,) = shown.pop("changes")
    assert change.keys() >= {"kind", "symbol", "roles", "lines"}
    removed = {"title": "Removed", "count": 1, "entries": ["free (we call)"], "more": 0}
    assert shown == {"engine": "motor", "old": "2.0", "new": "3.0", "summary": [removed]}
    assert json.loads(run(*arguments, "--summary")[1]) == shown


@pytest.mark.parametrize("engine", matrix.load())
def test_the_gate_refuses_an_installed_engine_that_lacks_what_we_use(engine, tmp_path, monkeypatch):
    stated = f"Name: {engine}\nVersion: 999"
    write(tmp_path, {f"{engine}/__init__.py": "", f"{engine}-999.dist-info/METADATA": stated})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, engine, raising=False)
    report = check_installed(engine)
    assert next(iter(report.verdicts.values())) == "broken"
    assert "module gone" in findings_text(report)
    assert engine not in sys.modules


def test_other_commands_do_not_pay_for_libcst():
    code = "import sys, ucm_adapt.cli; sys.exit('libcst' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
