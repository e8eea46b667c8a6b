"""Builds the package, runs the GPU tests and the copy benchmark, and prints a table.

It needs torch, transformers and pytest. The build needs scikit-build-core, nanobind, CMake, a C++
compiler and zstd, with nvcc for the copy kernel. On a machine without zstd's header and library,
unpack Debian's libzstd-dev anywhere with `dpkg -x`, and set CMAKE_PREFIX_PATH to its `usr`.

It uses no network, and installs nothing outside a temporary directory. Other arguments go to
pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
ROW = "{:42}{:>7}{:>7}{:>9}{:>9}"


class Steps:
    """Runs the steps, and collects a row of the table for each."""

    def __init__(self, directory):
        self.rows, self.passed = [], True
        self._directory = directory

    def run(self, name, *arguments, **variables):
        """Run Python in the directory that has the built package. Returns whether it passed."""
        print(f"== {name}", flush=True)
        report, started = self._directory / "report.xml", time.monotonic()
        report.unlink(missing_ok=True)
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(self._directory), **variables}
        status = subprocess.run([sys.executable, *arguments], cwd=self._directory, env=env)
        ok, tests, bad = status.returncode == 0, "", ""
        if report.exists():
            counts = ElementTree.parse(report).find("testsuite").attrib
            tests = int(counts["tests"])
            bad = sum(int(counts[kind]) for kind in ("failures", "errors", "skipped"))
            ok &= not bad
        seconds = f"{time.monotonic() - started:.0f}"
        self.rows.append(ROW.format(name, tests, bad, seconds, "passed" if ok else "FAILED"))
        self.passed &= ok
        return ok


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on torch's CPU device")
    options, for_pytest = parser.parse_known_args()
    on_cpu = options.cpu
    pytest = ["-m", "pytest", "-q", "--junitxml=report.xml", *([] if on_cpu else ["--gpu"])]
    pytest += for_pytest
    with tempfile.TemporaryDirectory() as name:
        steps, built = Steps(Path(name)), Path(name)
        offline = ["--no-build-isolation", "--no-deps", "--no-index"]
        if steps.run("Build", "-m", "pip", "install", "-q", *offline, "--target", built, ROOT):
            # Beside the checkout's tests, its own ucm_adapt would hide the one that was built.
            for folder in ("tests", "benchmarks", "docs"):
                shutil.copytree(ROOT / folder, built / folder)
            shutil.copy(ROOT / "pyproject.toml", built)
            steps.run("Store, copy paths and model", *pytest, "tests/gpu")
            steps.run("Sparse methods", *pytest, "tests/sparse")
            if not on_cpu:
                mapped = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
                conformance = "tests/gpu/test_conformance.py"
                steps.run("Store, on mapped virtual memory", *pytest, conformance, **mapped)
            steps.run("Copy benchmark", "-m", "benchmarks.gpu_copy", *(["--cpu"] * on_cpu))
    print("", ROW.format("", "tests", "failed", "seconds", ""), *steps.rows, sep="\n")
    return 0 if steps.passed else 1


if __name__ == "__main__":
    sys.exit(main())
