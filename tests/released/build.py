"""Builds the last release from the history, so that a process can run it in place of today's code.

This needs the build tools, which every engine's environment has.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
COMMIT = tomllib.loads(Path(__file__).with_name("release.toml").read_text())["commit"]

# An editable install of today's code takes precedence over PYTHONPATH, so this goes before it.
_SITECUSTOMIZE = """\
import os, sys
from importlib.machinery import PathFinder

class LastRelease:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] == "ucm_adapt":
            if spec := PathFinder.find_spec(name, path or [os.path.dirname(__file__)]):
                return spec
            raise ModuleNotFoundError(f"the last release has no module {name}", name=name)

sys.meta_path.insert(0, LastRelease)
"""


def variables(cache):
    """Returns the environment variables with which Python imports the last release.

    The release is built in the directory `cache`, unless it is there already.
    """
    installed = Path(cache, f"{COMMIT}-{sys.implementation.cache_tag}").resolve()
    if not installed.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _build(Path(scratch).resolve()).rename(installed)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(installed), os.getenv("PYTHONPATH")]))}


def _build(scratch):
    source, unpacked = scratch / "source", scratch / "unpacked"
    subprocess.run(["git", "archive", "-o", scratch / "source.tar", COMMIT], cwd=ROOT, check=True)
    shutil.unpack_archive(scratch / "source.tar", source)
    # Unoptimised, which builds in half the time.
    code = f"from scikit_build_core.build import build_wheel; build_wheel({str(scratch)!r})"
    unoptimised = {**os.environ, "SKBUILD_CMAKE_BUILD_TYPE": "None"}
    subprocess.run([sys.executable, "-c", code], cwd=source, env=unoptimised, check=True)
    (wheel,) = scratch.glob("*.whl")
    shutil.unpack_archive(wheel, unpacked, "zip")
    (unpacked / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return unpacked
