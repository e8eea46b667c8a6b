"""Builds a separate Python environment for the peers, which are not dependencies of ours."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from ucm_adapt.tools.bench.workload import BenchError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
UPSTREAM = tomllib.loads((ROOT / "tests/releases/upstream.toml").read_text())["plugin"]

_HOME = ROOT / ".nox" / "peers"
# Upstream publishes a wheel only for this version.
_PYTHON = "3.12"
_PACKAGES = ("numpy", "wrapt", "pyyaml", "patchelf")


@functools.cache
def python() -> Path:
    """Returns the environment's interpreter, and builds the environment if it is out of date."""
    stamp, recipe = _HOME / ".recipe", f"{_HOME} {UPSTREAM} {_PACKAGES}"
    if not stamp.exists() or stamp.read_text() != recipe:
        print(f"Preparing {_HOME.relative_to(ROOT)}", file=sys.stderr, flush=True)
        _create()
        _run("pip", "install", "--quiet", *_PACKAGES)
        _run("pip", "install", "--quiet", "--no-compile", "--no-deps", UPSTREAM)
        stamp.write_text(recipe)
    return _HOME / "bin" / "python"


def _create() -> None:
    command = [f"python{_PYTHON}", "-m", "venv", "--clear", str(_HOME)]
    try:
        # pyenv's shims refuse a version that is installed but not selected.
        subprocess.run(command, env={**os.environ, "PYENV_VERSION": _PYTHON}, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise BenchError(f"upstream's store needs python{_PYTHON} on PATH, with venv") from None


@functools.cache
def python_with_vllm_file_io() -> Path:
    """Copies the installed vLLM's file I/O module into the environment, and returns its Python.

    The module is linked with torch and CUDA but uses neither, so those links are removed.
    """
    interpreter = python()
    original = str(metadata.distribution("vllm").locate_file("vllm/fs_io_C.abi3.so"))
    copy = str(shutil.copy(original, _HOME / "lib" / f"python{_PYTHON}" / "site-packages"))
    for library in _run("patchelf", "--print-needed", copy).split():
        if library.startswith(("libtorch", "libc10", "libnvrtc", "libcuda")):
            _run("patchelf", "--remove-needed", library, copy)
    return interpreter


def _run(program: str, *arguments: str) -> str:
    command = [str(_HOME / "bin" / program), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
