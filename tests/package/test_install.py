"""Each way to install gives a working package, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
QUICK_WITHOUT_NVCC = [
    "--config-settings=cmake.build-type=None",
    "--config-settings=cmake.define.UCM_NVCC=/nonexistent",
]
USE = """
import sys
from importlib import metadata
(plugin,) = metadata.entry_points(group="vllm.general_plugins")
plugin.load()()
assert not {"wrapt", "yaml", "libcst", "ucm_adapt.store"} & sys.modules.keys(), "off is not light"

from ucm_adapt.compat import matrix, registry
from ucm_adapt.store import Memory, Partition, Store, StoreConfig
engine = matrix.load()["vllm"]
assert [module.name for module in registry.modules_for(engine, engine.tested[-1])]
with Store(StoreConfig(["."])) as store:
    task = store.dump(Partition(bytes(16)), [bytes(32)], Memory.from_buffer(bytearray(8), [8]), [0])
assert task.prefix() == 1
assert not {"torch", "vllm"} & {d.metadata["Name"] for d in metadata.distributions()}
"""


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "ENABLE_UCM_PATCH"}
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree, less what git ignores, as a repository of its own."""
    clone = tmp_path_factory.mktemp("clone")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in map(os.fsdecode, listed.split(b"\0")):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "test")):
        run("git", *command, cwd=clone)
    return clone


def wheel_from_sdist(clone, scratch):
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", clone)
    (built,) = scratch.glob("dist/*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", scratch / "audited", built)
    (wheel,) = scratch.glob("audited/*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (library,) = (name for name in archive.namelist() if ".so" in name)  # none was bundled
        assert b".entry ucm_copy(" in archive.read(library)
        extension = archive.extract(library, scratch)
    # zstd is linked in: the extension neither loads libzstd nor exports its symbols.
    assert b"libzstd" not in run("readelf", "--dynamic", extension)
    assert b"ZSTD" not in run("nm", "--dynamic", "--defined-only", extension)
    return [wheel]


def git_url(clone, scratch):
    return [*QUICK_WITHOUT_NVCC, f"git+{clone.as_uri()}"]


def editable(clone, scratch):
    return [*QUICK_WITHOUT_NVCC, "--editable", clone]


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url, editable])
def test_the_installed_package_works(clone, tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    tools = tmp_path / "env" / "bin"
    run(tools / "pip", "install", "--quiet", *source(clone, tmp_path))
    run(tools / "python", "-c", USE, cwd=tmp_path)
    (tmp_path / "ucm.yaml").write_text("storage_backends: .")
    printed = run(tools / "ucm-adapt", "config", "ucm.yaml", cwd=tmp_path)
    assert json.loads(printed)["storage_backends"] == [str(tmp_path)]
