"""Measures the disk's limit with fio, which is spared everything that a store has to do.

It reads or overwrites one allocated file with direct I/O, for a fixed time. So it creates and opens
no files, and its time has no start of threads and no first touch of a buffer in it.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from ucm_adapt.tools.bench.workload import BenchError


class Mode(NamedTuple):
    """fio's `ioengine`, `bs` in bytes, `iodepth` and `numjobs`."""

    engine: str
    request: int
    depth: int = 1
    jobs: int = 1


# Small requests keep their buffers in the CPU's cache, and large or many ones fill a deep queue.
MODES = {
    "fio, libaio, 8 of 1 MiB": Mode("libaio", 1 << 20, depth=8),
    "fio, libaio, 8 of 4 MiB": Mode("libaio", 4 << 20, depth=8),
    "fio, 4 jobs of 2 MiB": Mode("psync", 2 << 20, jobs=4),
}

_WARM_UP_MS = 100
_RUN_MS = 250


def require() -> None:
    if shutil.which("fio") is None:
        raise BenchError("fio is not on PATH; on Debian, run: apt-get install fio")


class Limit:
    """`read` and `write` return the seconds that `size` bytes take at fio's speed."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path, size
        # The file has room for the requests that any mode has in flight.
        self._file_size = max(size, *(m.request * m.depth * m.jobs for m in MODES.values()))
        self._run("write", {"bs": 1 << 20, "size": self._file_size, "end_fsync": 1})

    def read(self, mode: Mode) -> float:
        return self._time("read", mode)

    def write(self, mode: Mode) -> float:
        return self._time("write", mode)

    def _time(self, direction: str, mode: Mode) -> float:
        share = self._file_size // mode.jobs // mode.request * mode.request
        options = {
            "ioengine": mode.engine,
            "bs": mode.request,
            "iodepth": mode.depth,
            "numjobs": mode.jobs,
            "size": share,
            "offset_increment": share,
            "time_based": 1,
            "ramp_time": f"{_WARM_UP_MS}ms",
            "runtime": f"{_RUN_MS}ms",
        }
        return self._size / self._run(direction, options)

    def _run(self, direction: str, options: dict[str, object]) -> float:
        """Returns the bytes per second."""
        options = {"name": "limit", "filename": self._path.name, "rw": direction} | options
        options |= {"direct": 1, "invalidate": 0, "thread": 1, "group_reporting": 1}
        # A request costs a disk more for each piece of memory that it is scattered over. Our
        # store's buffers are huge pages, and this makes glibc give such pages to fio.
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        done = subprocess.run(
            ["fio", "--output-format=json", *(f"--{k}={v}" for k, v in options.items())],
            cwd=self._path.parent,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise BenchError(f"fio failed: {done.stderr or done.stdout}")
        result = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][direction]
        # A disk that stalls for the whole run has moved nothing, which is a speed and no error.
        return max(float(result["bw_bytes"]), 1)
