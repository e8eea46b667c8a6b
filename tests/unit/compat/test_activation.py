"""Starting the plugin in a subprocess, on a toy engine with another package's patch module."""

import os
import subprocess
import sys

import pytest

MATRIX = '[toy]\ntested = ["2.0.0", "2.1.0"]\n'
PATCHES = """
from ucm_adapt.compat.patch import patch

RANGES = {"toy": {"shout": ">=2.1"}}

@patch("toy:greet")
def shout(wrapped, name):
    return wrapped(name=name.upper())
"""
PROGRAM = """
import pathlib
from ucm_adapt import plugin
from ucm_adapt.compat import matrix
matrix._installed_matrix = lambda: pathlib.Path("matrix.toml")
plugin.start("toy")
plugin.start("toy")
import toy
print(toy.greet("ann"))
"""


@pytest.fixture
def start(tmp_path):
    """A function that installs the toy engine in the given release, and runs a program on it."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def start(release, parameter="name", switch="1", files=(), program=PROGRAM):
        write("matrix.toml", MATRIX)
        write("toy/__init__.py", f"def greet({parameter}: str): return 'hello ' + {parameter}\n")
        write("toy.dist-info/METADATA", f"Name: toy\nVersion: {release}\n")
        write("extra_patches.py", PATCHES)
        write("extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
        write("extra-1.dist-info/entry_points.txt", "[ucm_adapt.patches]\nloud = extra_patches\n")
        for name, text in dict(files).items():
            write(name, text)
        env = os.environ | {"ENABLE_UCM_PATCH": switch, "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return start


@pytest.mark.parametrize("switch", ["1", "True"])
def test_one_line_names_the_release_and_the_modules(start, switch):
    result = start("2.1.0+cu130", switch=switch)
    assert result.stdout == "hello ANN\n"
    (line,) = result.stderr.splitlines()
    assert line.endswith("toy 2.1.0+cu130: applied loud")


@pytest.mark.parametrize("switch", ["", "0"])
def test_nothing_happens_without_the_switch(start, switch):
    result = start("2.1.0", switch=switch)
    assert (result.stdout, result.stderr) == ("hello ann\n", "")


def test_a_patch_is_left_out_below_its_range(start):
    assert start("2.0.0").stdout == "hello ann\n"


def test_an_untested_release_that_fits_starts_with_one_warning(start):
    result = start("2.2.0")
    assert result.stdout == "hello ANN\n"
    assert result.stderr.count("toy 2.2.0 is untested; by the static check, it fits") == 1
    assert "ucm-adapt doctor --trial" in result.stderr


def test_an_untested_release_that_does_not_fit_stops_with_the_findings(start):
    result = start("2.2.0", parameter="who")
    assert result.returncode and not result.stdout
    assert "toy 2.2.0 does not fit" in result.stderr
    assert "extra_patches.py" in result.stderr and "toy:greet" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"release": "1.9.0"}, "older than 2.0.0"),
        ({"switch": "maybe"}, "ENABLE_UCM_PATCH='maybe'"),
        ({"files": {"ucm/integration/vllm/x.py": ""}}, "Unified Cache Manager is installed"),
        ({"files": {"extra_patches.py": ""}}, "needs RANGES"),
        ({"files": {"extra_patches.py": PATCHES.replace('"shout"', '"shuot"')}}, "'shout' needs"),
    ],
)
def test_a_start_that_cannot_work_names_the_cause(start, options, message):
    result = start(**{"release": "2.1.0"} | options)
    assert result.returncode and message in result.stderr


def test_patches_removed_by_an_import_whose_error_was_swallowed_are_not_active(start):
    swallowing = """
from contextlib import suppress
from ucm_adapt.compat.activation import is_active
print(is_active("toy"))
with suppress(Exception):
    import toy
print(is_active("toy"))
"""
    program = PROGRAM.partition("import toy")[0] + swallowing
    assert start("2.1.0", parameter="who", program=program).stdout == "True\nFalse\n"


def test_a_store_called_ucm_is_not_mistaken_for_upstream(start):
    assert start("2.1.0", files={"ucm/ucm-adapt-v1/x": ""}).stdout == "hello ANN\n"
