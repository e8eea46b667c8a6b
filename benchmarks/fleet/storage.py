"""Builds and drives storage_model.cc, which makes a directory behave like a `Storage`."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.fleet.hardware import SCALE, Storage
from ucm_adapt.tools.bench.workload import BenchError


class Traffic(NamedTuple):
    """What has gone to the modelled storage, in the modelled server's bytes."""

    operations: int
    read_bytes: int
    written_bytes: int


def compile_library(library: Path, *arguments: str | Path) -> Path:
    compiler = os.environ.get("CXX", "c++")
    try:
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library, *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"cannot build {library.name} with {compiler}: {error}") from None
    return library


def build(directory: Path) -> Path:
    """Returns the library for `LD_PRELOAD`."""
    source = Path(__file__).with_name("storage_model.cc")
    # A fortified build would define some of the wrapped functions inline.
    flags = ("-std=c++20", "-O1", "-U_FORTIFY_SOURCE", "-pthread")
    return compile_library(directory / "storage_model.so", *flags, source, "-ldl")


@contextlib.contextmanager
def modelled(directory: Path, storage: Storage, header_bytes: int = 0) -> Iterator[None]:
    """Models `directory` for this process, which can model only one at a time.

    The first `header_bytes` of each file count as they are, and every other byte counts `SCALE`
    times.
    """
    library = ctypes.CDLL(None)
    numbers = map(ctypes.c_double, (storage.operation_s, storage.bytes_per_s, SCALE))
    library.storage_model_start(bytes(directory), *numbers, ctypes.c_int64(header_bytes))
    try:
        yield
    finally:
        library.storage_model_stop()


def traffic() -> Traffic:
    """Returns the traffic since `modelled` was last entered."""
    counts = (ctypes.c_int64 * len(Traffic._fields))()
    ctypes.CDLL(None).storage_model_count(counts)
    return Traffic(*counts)


def lateness() -> float:
    """Returns the share by which the file calls took longer than the model says."""
    function = ctypes.CDLL(None).storage_model_lateness
    function.restype = ctypes.c_double
    return float(function())
