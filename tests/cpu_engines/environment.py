"""Builds a reusable virtual environment for each engine release. They all share one torch."""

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
    # Hide any GPU, and run Triton's kernels in its interpreter.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Otherwise numba raises torch's thread count, and a forked worker then waits for ever for
    # threads that the fork did not copy.
    "NUMBA_NUM_THREADS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    # With any value, this lets several data-parallel ranks share one NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    # Without these, an engine reports its usage, and probes a public address to find its own IP.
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
    """Build or update the release's environment, with this checkout installed as editable."""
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

    # An editable install reads Python files in place, so only their list of names forces a rebuild.
    native = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *(ROOT / "store").rglob("*.*")]
    modules = sorted(str(p) for d in ("ucm_adapt", "patches") for p in (ROOT / d).rglob("*.py"))
    state = _fingerprint(*native) + str(modules) + tools
    _once(HOME / "wheel", "project", state, _build_editable)
    _once(env, "project", state, lambda: _install_project(env))
    return env


def _make_shared() -> None:
    """Create the environment with torch and the build tools, which all the others import from."""
    shared = HOME / "shared"
    _run(sys.executable, "-m", "venv", "--clear", shared)
    # Use pip here: a CPU build of torch is usually chosen in pip's settings, which uv ignores.
    tools = [PINS["torch"], "uv", *PROJECT["build-system"]["requires"], "cmake", "ninja"]
    _run(shared / "bin" / "pip", "install", "--quiet", "--no-compile", *tools)


def _make_engine(env: Path, engine: str, release: str) -> None:
    """Install the engine's wheel, with the dependencies that pins.toml chooses for a CPU."""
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

    # torchvision's compiled operators do not load with a CPU torch, and the tests need only its
    # Python code. So empty the file that registers the operators. That file is a hard link into
    # uv's cache, so it has to be replaced instead of truncated.
    registrations = site / "torchvision" / "_meta_registrations.py"
    registrations.unlink()
    registrations.touch()


def _build_editable() -> None:
    """Build one editable wheel for all the environments. A rebuild takes only seconds."""
    shutil.rmtree(HOME / "wheel", ignore_errors=True)
    settings = {"build-dir": str(HOME / "build"), "build.verbose": "false"}
    hook = f"build_editable({str(HOME / 'wheel')!r}, {settings!r})"
    code = f"from scikit_build_core.build import build_editable; {hook}"
    _run(HOME / "shared" / "bin" / "python", "-c", code, quiet=True)


def _install_project(env: Path) -> None:
    (wheel,) = (HOME / "wheel").glob("*.whl")
    _install(env, "--reinstall-package", "ucm-adapt", wheel, *PROJECT["dependency-groups"]["test"])


def _once(directory: Path, step: str, state: str, make: Callable[[], None]) -> None:
    """Call `make`, unless the step has already succeeded with this same `state`."""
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
    """Run a build command, and send its output to standard error.

    Standard output is kept free for the command that the environment is being built for.
    """
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode or not quiet:
        sys.stderr.write(result.stdout)
    result.check_returncode()
