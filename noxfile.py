"""Every check of the project. `nox` runs the default ones, and `nox -l` lists them all."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from tests.cpu_engines import environment, results  # noqa: E402

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
MATRIX = nox.project.load_toml(ROOT / "compat_matrix.toml")
# An engine that is only checked statically cannot run here.
TESTED = {
    name: [f"{name}=={v}" for v in table["tested"]]
    for name, table in MATRIX.items()
    if "tested" in table
}
OLDEST = [releases[0] for releases in TESTED.values()]
NEWEST = [releases[-1] for releases in TESTED.values()]
SUITES = {"vllm": "tests/engines", "sglang": "tests/sglang"}
RESTARTS = {
    "vllm": "tests/engines/servers/test_restart.py::TestAfterARestart",
    "sglang": "tests/sglang/test_module_hicache.py::TestAfterARestart",
}
SANITIZERS = {"plain": "", "asan": "address,undefined", "tsan": "thread"}


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def install_without_store(session: nox.Session) -> None:
    """The static check needs no C++."""
    session.install(*group("test"), "--editable", ".", env={"SKBUILD_WHEEL_CMAKE": "false"})


def install_nvcc(session: nox.Session) -> None:
    """The CUDA compiler and headers, which need no GPU."""
    session.install(*group("cuda"))
    (nvcc,) = Path(session.virtualenv.location).glob("lib/*/site-packages/nvidia/*/bin/nvcc")
    session.env["CUDA_HOME"] = str(nvcc.parents[1])


def in_engine(session: nox.Session, requirement: str, *command: str) -> int:
    """Run a command in an engine release's environment, and return its exit status."""
    engine, _, release = requirement.partition("==")
    if engine not in TESTED or not release:
        session.error(f"expected a release such as {NEWEST[0]}, not {requirement!r}")
    try:
        env = environment.prepare(engine, release)
    except subprocess.CalledProcessError:
        session.error(f"cannot build the environment of {requirement}; the cause is above")
    path = f"{env / 'bin'}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, **environment.VARIABLES, "VIRTUAL_ENV": str(env), "PATH": path}
    session.log(f"{requirement}: {' '.join(command)}")
    try:
        return subprocess.run(command, env=variables, check=False).returncode
    except OSError as error:
        session.error(f"cannot run {command[0]}: {error.strerror}")


def engine_suite(session: nox.Session, requirement: str, *arguments: str) -> int:
    """pytest in that environment. Suites take turns, since each looks for what its engines leak."""
    with Path(session.cache_dir, "engine-suite.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return in_engine(session, requirement, "pytest", "-q", *arguments)


@nox.session
def lint(session: nox.Session) -> None:
    """Lint and formatting, of Python and C++."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = [
        str(path) for path in Path("store").rglob("*") if path.suffix in (".cc", ".cu", ".h")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session
def types(session: nox.Session) -> None:
    """mypy, on the source."""
    session.install(*group("types"), *PROJECT["project"]["dependencies"])
    session.run("mypy")


@nox.session
def imports(session: nox.Session) -> None:
    """The import boundaries in pyproject.toml."""
    session.install(*group("imports"))
    session.run("lint-imports", "--no-cache")


def install_with_store(session: nox.Session) -> None:
    install_nvcc(session)
    # Unoptimised, which builds in half the time. The engine environments are optimised.
    env = {"CMAKE_ARGS": "-DUCM_WERROR=ON -DUCM_REQUIRE_PTX=ON", "SKBUILD_CMAKE_BUILD_TYPE": "None"}
    session.install(*group("test"), *group("mooncake"), "--editable", ".", env=env)


@nox.session
def unit(session: nox.Session) -> None:
    """The tests that need no engine and no GPU."""
    install_with_store(session)
    session.run("pytest", "-q", *session.posargs)


@nox.session(default=False)
def released(session: nox.Session) -> None:
    """The last release's tests that need no engine, unchanged, against today's code."""
    install_with_store(session)
    release = nox.project.load_toml(ROOT / "tests" / "released" / "release.toml")
    corrected = [f"--deselect={test}" for test in release["corrected"]]
    with tempfile.TemporaryDirectory() as tree:
        archive = f"{tree}/tests.tar"
        old_files = (release["commit"], "tests", "pyproject.toml")
        session.run("git", "archive", "--output", archive, *old_files, external=True)
        shutil.unpack_archive(archive, tree)
        # Some of those tests compare the manual with the code, so they get today's of both.
        for name in ("README.md", "docs", "compat_matrix.toml", "noxfile.py", "patches"):
            Path(tree, name).symlink_to(ROOT / name)
        with session.chdir(tree):
            session.run("pytest", "-q", "tests/unit", *corrected)
            if engine_suite(session, TESTED["vllm"][-1], "tests/sparse"):  # these need torch
                session.error("the released tests of sparse attention failed")


@nox.session(python=False, default=False)
def upgrade(session: nox.Session) -> None:
    """Servers of the last release beside today's, on one store. It is built from the history."""
    suites = {releases[-1]: f"tests/upgrade/test_{name}.py" for name, releases in TESTED.items()}
    # pytest's status is 5 if the arguments select no test of that engine.
    statuses = {
        each: engine_suite(session, each, suites[each], *session.posargs) for each in suites
    }
    if failed := [each for each, status in statuses.items() if status not in (0, 5)]:
        session.error(f"the upgrade failed on {', '.join(failed)}")
    if 0 not in statuses.values():
        session.error("no test was selected")


@nox.session(python=False, default=False)
def gpu(session: nox.Session) -> None:
    """The tests and the copy benchmark on a real GPU, in the environment that nox itself is in."""
    session.run(sys.executable, "-m", "tests.gpu", *session.posargs)


@nox.session
def native(session: nox.Session) -> None:
    """The store's C++ tests, which need doctest: nox -s native -- [plain] [asan] [tsan]"""
    session.install(*group("native"))
    install_nvcc(session)
    for name in session.posargs or ["plain"]:
        build = Path(session.cache_dir, "native", name)
        options = ["-DUCM_TESTS=ON", "-DUCM_WERROR=ON", f"-DUCM_SANITIZE={SANITIZERS[name]}"]
        options += ["-DUCM_REQUIRE_PTX=ON"]
        options += ["-DCMAKE_BUILD_TYPE=Release"] if name == "plain" else []
        session.run("cmake", "-G", "Ninja", "-B", build, *options, silent=True)
        session.run("cmake", "--build", build, silent=True)
        # Older TSan runtimes cannot start under recent kernels' address randomisation.
        prefix = ["setarch", "--addr-no-randomize"] if name == "tsan" else []
        session.run(*prefix, build / "store" / "store_tests", external=True)


@nox.session(python=False)
def engines(session: nox.Session) -> None:
    """vLLM's core set on its newest release, and the other tests that need that environment."""
    others = ["tests/gpu", "tests/sparse", "tests/benchmarks"]
    tests = session.posargs or [SUITES["vllm"], *others, "-m", "not full"]
    if engine_suite(session, TESTED["vllm"][-1], *tests):
        session.error("vLLM's suite failed")


@nox.session(python=False)
def sglang(session: nox.Session) -> None:
    """SGLang's core set on its newest release."""
    tests = session.posargs or [SUITES["sglang"], "-m", "not full"]
    if engine_suite(session, TESTED["sglang"][-1], *tests):
        session.error("SGLang's suite failed")


@nox.session(python=False, default=False)
def mounts(session: nox.Session) -> None:
    """The connector on a FUSE mount that is slow or hangs."""
    if engine_suite(session, TESTED["vllm"][-1], "tests/mounts", *session.posargs):
        session.error("the mount tests failed")


@nox.session(default=False)
def nfs(session: nox.Session) -> None:
    """The store on Linux's own NFS client and server, in a user-mode Linux guest."""
    session.run(sys.executable, "-m", "tests.nfs", "--check", external=True)
    install_with_store(session)
    session.run("python", "-m", "tests.nfs", *session.posargs)


@nox.session(python=False, default=False)
def chaos(session: nox.Session) -> None:
    """A real server under aborts, damaged files and slow storage."""
    if engine_suite(session, TESTED["vllm"][-1], "-s", "tests/chaos", *session.posargs):
        session.error("the chaos run failed")


@nox.session(python=False, default=False)
def architectures(session: nox.Session) -> None:
    """A restart of each decoder architecture on vLLM: nox -s architectures -- [NAME...]"""
    command = ("python", "-m", "tests.architectures", *session.posargs)
    if in_engine(session, TESTED["vllm"][-1], *command):
        session.error("the sweep over the architectures failed")


@nox.session(python=False, default=False)
def mooncake(session: nox.Session) -> None:
    """Servers that share only Mooncake, vLLM's in separate network namespaces. Needs root."""
    uv = str(environment.HOME / "shared" / "bin" / "uv")
    for engine, tests in (("vllm", "tests/mooncake/servers"), ("sglang", "tests/mooncake/hicache")):
        requirement = TESTED[engine][-1]
        if in_engine(session, requirement, uv, "pip", "install", "--quiet", *group("mooncake")):
            session.error("cannot install Mooncake")
        if engine_suite(session, requirement, "-s", tests, *session.posargs):
            session.error(f"the Mooncake servers failed on {requirement}")


@nox.session(default=False)
def package(session: nox.Session) -> None:
    """Install from a wheel, an sdist, a git URL and as editable, and use each from elsewhere."""
    session.install(*group("test"), "auditwheel", "build", "patchelf")
    install_nvcc(session)
    session.run("pytest", "-q", "tests/package", *session.posargs)


@nox.session(default=False)
def check(session: nox.Session) -> None:
    """The static check of every release in the matrix, and its own tests on their sources."""
    install_without_store(session)
    session.run("ucm-adapt", "check", "--all")
    session.run("pytest", "-q", "tests/releases", *session.posargs)


@nox.session(default=False)
def latest(session: nox.Session) -> None:
    """Each engine's newest published release: the static check, a restart, and doctor's trial."""
    install_without_store(session)
    failed = []
    try:
        session.run("ucm-adapt", "check", *MATRIX, *session.posargs)
    except nox.command.CommandFailed:
        failed.append("the static check")
    with output_on_stderr():  # standard output is the check's report, in the format asked for
        for engine in TESTED:
            requirement = newest_published(session, engine)
            if engine_suite(session, requirement, RESTARTS[engine], "-m", "not full"):
                failed.append(f"the restart on {requirement}")
            if in_engine(session, requirement, "ucm-adapt", "doctor", "--trial"):
                failed.append(f"the trial on {requirement}")
    if failed:
        session.error(f"failed: {', '.join(failed)}")


def newest_published(session: nox.Session, engine: str) -> str:
    listing = session.run("python", "-m", "pip", "index", "versions", engine, silent=True)
    if not (newest := re.search(rf"^{engine} \((\S+)\)$", str(listing), re.MULTILINE)):
        session.error(f"pip names no release of {engine}: {listing}")
    return f"{engine}=={newest[1]}"


@contextlib.contextmanager
def output_on_stderr() -> Iterator[None]:
    """For child processes too."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@nox.session(python=False, default=False)
def matrix(session: nox.Session) -> None:
    """The engine suite on every tested release, or: nox -s matrix -- [--core] ENGINE==RELEASE..."""
    aliases = {"oldest": OLDEST, "newest": NEWEST, **TESTED}
    aliases |= {f"{name}==oldest": releases[:1] for name, releases in TESTED.items()}
    parser = argparse.ArgumentParser(prog="nox -s matrix --")
    parser.add_argument("releases", nargs="*", metavar="ENGINE==RELEASE", help=", ".join(aliases))
    parser.add_argument("--core", action="store_true", help="only the core set, on any release")
    parser.add_argument("--full", action="store_true", help="the full set, on any release")
    args = parser.parse_args(session.posargs)
    if args.core and args.full:
        parser.error("give --core or --full, not both")
    chosen = [release for name in args.releases for release in aliases.get(name, [name])]

    rows = []
    for requirement in chosen or [release for each in TESTED.values() for release in each]:
        full = args.full or (requirement in OLDEST + NEWEST and not args.core)
        report = Path(session.cache_dir, "matrix.xml")
        report.unlink(missing_ok=True)
        options = [f"--junitxml={report}", *([] if full else ["-m", "not full"])]
        suite = SUITES.get(requirement.partition("==")[0], "")  # a wrong name is refused below
        status = engine_suite(session, requirement, suite, *options)
        rows.append(results.read(requirement, "full" if full else "core", report, status, MATRIX))
    print(results.table(rows))
    if failed := [row.requirement for row in rows if not row.passed]:
        session.error(f"the engine suite failed on {', '.join(failed)}")


@nox.session(python=False, default=False)
def demo(session: nox.Session) -> None:
    """Serve a model, restart it, and compare the times to first token: nox -s demo -- [ENGINE]"""
    engine, *more = session.posargs or ["vllm"]
    if more or engine not in TESTED:
        session.error(f"usage: nox -s demo -- [{'|'.join(TESTED)}]")
    if in_engine(session, TESTED[engine][-1], "python", "-m", "tests.cpu_engines.demo", engine):
        session.error("the demo failed")


@nox.session(python=False, default=False)
def bench(session: nox.Session) -> None:
    """Measure us beside the peers, for docs/performance.md: nox -s bench -- [PART] [OPTION...]"""
    for arguments in [session.posargs] if session.posargs else [[], ["sglang"]]:
        engine = "sglang" if arguments[:1] == ["sglang"] else "vllm"
        if in_engine(session, TESTED[engine][-1], "python", "-m", "benchmarks", *arguments):
            session.error("the benchmark failed")


@nox.session(python=False, default=False)
def run(session: nox.Session) -> None:
    """Run a command in a release's environment: nox -s run -- ENGINE==RELEASE COMMAND..."""
    if len(session.posargs) < 2:
        session.error(f"usage: nox -s run -- {NEWEST[0]} COMMAND...")
    with session.chdir(session.invoked_from):
        if status := in_engine(session, *session.posargs):
            session.error(f"the command exited with status {status}")
