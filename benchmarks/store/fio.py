"""Measures the disk's limit with fio, using direct I/O on one file for each block."""

from __future__ import annotations

import json
import math
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ucm_adapt.tools.bench.workload import BenchError


class Mode(NamedTuple):
    """fio's `ioengine`, `numjobs` and `iodepth`."""

    engine: str
    jobs: int
    depth: int = 1


# libaio is not tried for writes, because a write that extends a file is always synchronous.
WRITES = {"fio, 4 jobs": Mode("psync", 4), "fio, 16 jobs": Mode("psync", 16)}
READS = WRITES | {"fio, libaio": Mode("libaio", 1, 32)}


def require() -> None:
    if shutil.which("fio") is None:
        raise BenchError("fio is not on PATH; on Debian, run: apt-get install fio")


def write(scratch: Path, files: int, file_size: int, mode: Mode) -> float:
    """Returns the seconds that fio takes to create and write new files."""
    directory = Path(tempfile.mkdtemp(dir=scratch))
    return _run(directory, files, file_size, mode, "write", "--create_on_open=1")


def read(scratch: Path, paths: Sequence[Path], mode: Mode) -> float:
    """Returns the seconds that fio takes to read `paths`, through links named as fio expects."""
    jobs = math.gcd(mode.jobs, len(paths))
    with tempfile.TemporaryDirectory(dir=scratch) as links:
        for index, path in enumerate(paths):
            Path(links, f"{index % jobs}.{index // jobs}").hardlink_to(path)
        return _run(Path(links), len(paths), paths[0].stat().st_size, mode, "read", "--readonly")


def _run(directory: Path, files: int, size: int, mode: Mode, direction: str, flag: str) -> float:
    jobs = math.gcd(mode.jobs, files)
    options = {
        "name": "blocks",
        "rw": direction,
        "filename_format": "$jobnum.$filenum",
        "numjobs": jobs,
        "nrfiles": files // jobs,
        "filesize": size,
        "bs": size,
        "ioengine": mode.engine,
        "iodepth": mode.depth,
        "openfiles": min(mode.depth, files // jobs),
        "direct": 1,
        "invalidate": 0,
        "fallocate": "none",
        "thread": 1,
        "group_reporting": 1,
    }
    command = ["fio", "--output-format=json", *(f"--{k}={v}" for k, v in options.items()), flag]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"fio failed: {done.stderr or done.stdout}")
    result = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][direction]
    if result["io_bytes"] != files * size:
        raise BenchError(f"fio moved {result['io_bytes']} bytes, not {files * size}")
    return max(int(result["runtime"]), 1) / 1000
