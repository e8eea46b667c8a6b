"""Opening a release or a plugin. The real pip runs, with a directory of wheels as its index."""

import os
import sys
import venv
import zipfile

import pytest

from tests.unit.check.synthetic import write, write_wheel
from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.source import wheels
from ucm_adapt.check.source.environment import inspect_environment
from ucm_adapt.check.source.targets import installed_releases, open_plugin, open_release

FILES = {"motor/__init__.py": "", "motor/core.py": "x = 1"}
METADATA = {"motor-2.1.dist-info/METADATA": "Name: motor\nVersion: 2.1"}


@pytest.fixture
def index(tmp_path, monkeypatch):
    (tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.setenv(wheels.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "index"


def test_only_sources_are_cached_and_then_need_no_index(index, tmp_path):
    extras = {"motor/fast.abi3.so": "binary", "motor/data.json": "{}", "../outside.py": ""}
    wheel = write_wheel(index / "motor-2.0-py3-none-any.whl", FILES | extras)
    assert str(open_release("motor>=1", ["motor"]).version) == "2.0"
    wheel.unlink()

    release = open_release("Motor == 2.0", ["motor"])
    assert release.sources["motor.core"].text == "x = 1"
    assert release.sources["motor.fast"].read is None
    (entry,) = (tmp_path / "cache").iterdir()
    sizes = {m.filename: m.file_size for m in zipfile.ZipFile(entry).infolist()}
    del sizes["sources.dist-info/METADATA"]
    assert sizes == {"motor/__init__.py": 0, "motor/core.py": 5, "motor/fast.abi3.so": 0}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "index"]


@pytest.mark.parametrize("spelling", ["2", "2.0.0", "v2.00"])
def test_the_cache_knows_a_version_however_it_is_spelled(index, spelling):
    wheel = write_wheel(index / "motor-2.0-py3-none-any.whl", FILES)
    open_release("motor==2.0", ["motor"])
    wheel.unlink()
    assert str(open_release(f"motor=={spelling}", ["motor"]).version) == "2.0"


@pytest.fixture
def run_pip(index, tmp_path, monkeypatch):
    """Hide every pip from the check, and return the text of a script that runs the real one."""
    pip = [sys.executable, "-m", "pip"]
    script = f"import os, sys\nos.execv({pip[0]!r}, {pip!r} + sys.argv[1:])"
    write_wheel(index / "motor-2.0-py3-none-any.whl", FILES)
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    return script


def test_without_any_pip_the_error_says_what_to_run(run_pip):
    with pytest.raises(TargetError, match=r"run `uv pip install --python \S+/bare/bin/python pip`"):
        open_release("motor", ["motor"])


def test_a_pip_on_the_path_serves(run_pip, tmp_path):
    write(tmp_path, {"bin/pip": f"#!{sys.executable}\n{run_pip}"})
    (tmp_path / "bin/pip").chmod(0o755)
    assert str(open_release("motor", ["motor"]).version) == "2.0"


def test_the_pip_bundled_with_python_serves(run_pip, tmp_path, monkeypatch):
    write(tmp_path / "lib/ensurepip", {"__init__.py": "", "_bundled/README": ""})
    write_wheel(tmp_path / "lib/ensurepip/_bundled/pip-1.whl", {"pip/__main__.py": run_pip}, "pip")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    del sys.modules["ensurepip"]
    assert str(open_release("motor", ["motor"]).version) == "2.0"


def test_a_plugins_directory_need_not_be_named_like_a_package(tmp_path):
    write(tmp_path / "my-addon", {"__init__.py": "", "hooks.py": ""})
    assert sorted(open_plugin(str(tmp_path / "my-addon"))) == ["my_addon", "my_addon.hooks"]


def test_a_wheel_for_another_python_serves(index):
    tag = "cp313" if sys.version_info[:2] == (3, 12) else "cp312"
    name = f"addon-1.0-{tag}-{tag}-manylinux_2_28_x86_64.whl"
    write_wheel(index / name, {"addon.py": ""}, "addon", "1.0")
    assert list(open_plugin("addon==1.0")) == ["addon"]


def test_an_unknown_release_is_reported_in_pips_words(index):
    with pytest.raises(TargetError, match=r"could not fetch .*No matching distribution"):
        open_release("motor==9", ["motor"])


@pytest.mark.parametrize(
    ("files", "inside", "version"),
    [
        (METADATA, "", "2.1"),
        (METADATA, "motor", "2.1"),
        ({"motor/_version.py": "__version__ = version = '2.2.dev1'"}, "", "2.2.dev1"),
    ],
)
def test_a_directory_states_its_version(tmp_path, files, inside, version):
    release = open_release(str(write(tmp_path, FILES | files) / inside), ["motor"])
    assert (str(release.version), sorted(release.sources)[:1]) == (version, ["motor"])


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("checkout", "name it with --release"),
        ("checkout/motor/core.py", "is not a wheel"),
        ("empty", "holds no engine"),
        ("other.whl", "holds other, not an engine"),
        ("bare.whl", "no .dist-info/METADATA"),
        ("absent.whl", "no such file"),
        ("2.0", "try motor==2.0"),
        ("motor=2", "not a wheel, a directory or a requirement"),
        ("motor @ file:///motor.tar.gz ; python_version > '3'", "not a URL"),
        ("", "not a wheel, a directory or a requirement"),
    ],
)
def test_a_bad_target_is_explained(index, tmp_path, monkeypatch, target, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "checkout", FILES)
    write(tmp_path / "empty", {"README": ""})
    write_wheel("other.whl", {"other.py": ""}, "other")
    zipfile.ZipFile("bare.whl", "w").close()
    with pytest.raises(TargetError, match=message):
        open_release(target, ["motor"])


def test_a_damaged_member_is_an_error(tmp_path):
    wheel = write_wheel(tmp_path / "motor.whl", FILES)
    wheel.write_bytes(wheel.read_bytes().replace(b"x = 1", b"y = 1"))
    with pytest.raises(TargetError, match=r"cannot read motor/core\.py: Bad CRC"):
        _ = open_release(str(wheel), ["motor"]).sources["motor.core"].text


def test_another_interpreter_is_asked_without_importing_its_engine(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(TargetError, match=f"no engine .* is installed in {tmp_path}"):
        installed_releases(inspect_environment(["motor"], tmp_path), ["motor"])

    entry_points = {"motor-2.1.dist-info/entry_points.txt": "[ucm_adapt.patches]\nfix = motor.fix"}
    site = next(tmp_path.glob("lib/*/site-packages"))
    write(site, {"motor/__init__.py": "raise SystemExit(1)"} | METADATA | entry_points)
    environment = inspect_environment(["motor"], tmp_path / "bin" / "python")
    (release,) = installed_releases(environment, ["motor"])
    assert (str(release.version), release.origin) == ("2.1", str(site / "motor"))
    assert [extension.module for extension in environment.extensions] == ["motor.fix"]


def test_something_that_is_no_interpreter_is_explained(tmp_path):
    with pytest.raises(TargetError, match=r"cannot run .*No such file"):
        inspect_environment(["motor"], tmp_path)
    (tmp_path / "mute").write_text("#!/bin/sh\n")
    (tmp_path / "mute").chmod(0o755)
    with pytest.raises(TargetError, match="not a working Python"):
        inspect_environment(["motor"], tmp_path / "mute")
