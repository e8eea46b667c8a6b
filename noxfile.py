"""Every check of the project. `nox` runs the default ones, and `nox -l` lists them all."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from tests.cpu_engines import environment  # noqa: E402

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
MATRIX = nox.project.load_toml(ROOT / "compat_matrix.toml")
TESTED = [f"{engine}=={release}" for engine, table in MATRIX.items() for release in table["tested"]]


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def in_engine(session: nox.Session, requirement: str, *command: str) -> int:
    """Run a command in an engine release's environment, and return its exit status."""
    engine, _, release = requirement.partition("==")
    if engine not in MATRIX or not release:
        session.error(f"expected a release such as {TESTED[-1]}, not {requirement!r}")
    env = environment.prepare(engine, release)
    path = f"{env / 'bin'}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, **environment.VARIABLES, "VIRTUAL_ENV": str(env), "PATH": path}
    session.log(f"{requirement}: {' '.join(command)}")
    try:
        return subprocess.run(command, env=variables, check=False).returncode
    except OSError as error:
        session.error(f"cannot run {command[0]}: {error.strerror}")


@nox.session
def lint(session: nox.Session) -> None:
    """Formatting, lint and import boundaries."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = [str(p) for p in Path("store").rglob("*") if p.suffix in (".cc", ".h")]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session(python=False, default=False)
def demo(session: nox.Session) -> None:
    """Serve a model, restart it, and compare the times to first token."""
    if in_engine(session, TESTED[-1], "python", "-m", "tests.cpu_engines.demo"):
        session.error("the demo failed")


@nox.session(python=False, default=False)
def run(session: nox.Session) -> None:
    """Run a command in a release's environment: nox -s run -- ENGINE==RELEASE COMMAND..."""
    if len(session.posargs) < 2:
        session.error(f"usage: nox -s run -- {TESTED[-1]} COMMAND...")
    with session.chdir(session.invoked_from):
        if status := in_engine(session, *session.posargs):
            session.error(f"the command exited with status {status}")
