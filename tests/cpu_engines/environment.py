"""Builds the reusable environments: one for each engine release, over one shared torch."""

from __future__ import annotations

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from nox.project import load_toml
from packaging.specifiers import SpecifierSet

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
HOME = ROOT / ".nox" / "engines"
PINS = load_toml(HERE / "pins.toml")
PROJECT = load_toml(ROOT / "pyproject.toml")

VARIABLES = {
    # No GPU, and kernels that Triton interprets.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",  # or it gives torch more, and a forked worker waits for them for ever
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # being set at all lets data-parallel ranks share a node
    # Without these an engine reports usage, and probes a public address to learn its own.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Without bytecode files, every start takes a minute longer.
    "PYTHONDONTWRITEBYTECODE": "",
}


def prepare(engine: str, release: str) -> Path:
    """The release's environment, with this checkout installed as editable."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _prepare(engine, release)


def _prepare(engine: str, release: str) -> Path:
    env = HOME / f"{engine}-{release}"
    tools = f"{sys.version} {ROOT} {PINS['torch']} {PROJECT['build-system']}"
    _once(HOME / "shared", "tools", tools, _make_shared)
    recipe = f"{tools} {PINS[engine]}"
    _once(env, "engine", recipe, lambda: _make_engine(env, engine, release))

    # Python sources are used in place, so only their names matter here.
    native = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *(ROOT / "store").rglob("*.*")]
    modules = sorted(str(p) for d in ("ucm_adapt", "patches") for p in (ROOT / d).rglob("*.py"))
    state = _fingerprint(*native) + str(modules) + tools
    _once(HOME / "wheel", "project", state, _build_editable)
    _once(env, "project", state, lambda: _install_project(env))
    return env


def _make_shared() -> None:
    shared = HOME / "shared"
    _run(sys.executable, "-m", "venv", "--clear", shared)
    # pip, since a CPU build of torch is usually offered through its settings, which uv ignores.
    tools = [PINS["torch"], "uv", *PROJECT["build-system"]["requires"], "cmake", "ninja"]
    _run(shared / "bin" / "pip", "install", "--quiet", "--no-compile", *tools)


def _make_engine(env: Path, engine: str, release: str) -> None:
    pins = PINS[engine]
    _run(sys.executable, "-m", "venv", "--clear", "--without-pip", env)
    site = _site_packages(env)
    (site / "shared.pth").write_text(f"{_site_packages(HOME / 'shared')}\n")

    _install(env, "--no-deps", f"{engine}=={release}")
    (distribution,) = metadata.distributions(name=engine, path=[str(site)])
    wanted = [r for r in distribution.requires or () if "extra ==" not in r]
    wanted = [r for r in wanted if not r.lower().startswith(tuple(pins["left_out"]))]
    bare = [r for r in wanted if re.split(r"[^\w-]", r)[0] in pins["without_dependencies"]]
    held_back = [
        r for span, rs in pins["held_back"].items() if release in SpecifierSet(span) for r in rs
    ]

    _install(env, *(r for r in wanted if r not in bare), *pins["added"])
    _install(env, "--no-deps", *bare, *held_back, *pins["added_without_dependencies"])
    _install(env, "--editable", HERE / pins.get("plugin", "plugin"))

    # torchvision's compiled operators do not load beside a CPU torch, and only its Python half
    # is needed. The file is a hard link into uv's cache, so replace it rather than write to it.
    registrations = site / "torchvision" / "_meta_registrations.py"
    registrations.unlink()
    registrations.touch()


def _build_editable() -> None:
    """One editable wheel serves every environment, and rebuilds in seconds."""
    shutil.rmtree(HOME / "wheel", ignore_errors=True)
    settings = {"build-dir": str(HOME / "build"), "build.verbose": "false"}
    hook = f"build_editable({str(HOME / 'wheel')!r}, {settings!r})"
    code = f"from scikit_build_core.build import build_editable; {hook}"
    _run(HOME / "shared" / "bin" / "python", "-c", code, quiet=True)


def _install_project(env: Path) -> None:
    (wheel,) = (HOME / "wheel").glob("*.whl")
    _install(env, "--reinstall-package", "ucm-adapt", wheel, *PROJECT["dependency-groups"]["test"])


def _once(directory: Path, step: str, state: str, make: Callable[[], None]) -> None:
    """Run a step unless it has already succeeded for this state."""
    stamp, digest = directory / f".{step}", hashlib.sha256(state.encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"Preparing {directory.relative_to(ROOT)} ({step})", file=sys.stderr, flush=True)
        stamp.unlink(missing_ok=True)
        make()
        stamp.write_text(digest)


def _fingerprint(*files: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()


def _site_packages(env: Path) -> Path:
    return next(env.glob("lib/python*/site-packages"))


def _install(env: Path, *arguments: str | Path) -> None:
    uv = HOME / "shared" / "bin" / "uv"
    _run(uv, "pip", "install", "--quiet", "--python", env / "bin" / "python", *arguments)


def _run(*command: str | Path, quiet: bool = False) -> None:
    """Keeps standard output clear for the command that the environment was built for."""
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode or not quiet:
        sys.stderr.write(result.stdout)
    result.check_returncode()
