"""Runs experiments in processes that have the storage model preloaded and vLLM started.

An experiment is a module's function that uses `server.serving`:

    def first_token_s(storage):
        with in_memory() as directory, serving(Ours(), directory, storage) as server:
            return server.serve([Arrival(0, [1] * 32_000)])[0].first_token_s

    with Simulator(scratch) as simulator:
        seconds = simulator.map(first_token_s, [NVME, NFS], at_once=2)
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar
from unittest import mock

from benchmarks.fleet import storage

Case = TypeVar("Case")
Result = TypeVar("Result")

# vLLM's native file I/O is linked with these, but uses nothing from them.
_CUDA_LIBRARIES = ("libnvrtc.so.13", "libc10_cuda.so", "libtorch_cuda.so")


class Simulator(contextlib.AbstractContextManager["Simulator"]):
    """One process starts vLLM, and each experiment runs in a fork of it."""

    def __init__(self, scratch: Path) -> None:
        variables = {
            "LD_PRELOAD": str(storage.build(scratch)),
            "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR"),
            "UC_LOGGER_LEVEL": os.environ.get("UC_LOGGER_LEVEL", "error"),
        }
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, variables):
            self._process.submit(_boot, scratch).result()

    def __exit__(self, *exception: object) -> None:
        self._process.shutdown()

    def map(
        self, experiment: Callable[[Case], Result], cases: Sequence[Case], at_once: int = 1
    ) -> list[Result]:
        """Returns the experiment's result for each case."""
        return self._process.submit(_map, experiment, cases, at_once).result()


@contextlib.contextmanager
def in_memory() -> Iterator[Path]:
    """Yields a directory for a store, in which a real file operation takes next to no time."""
    with tempfile.TemporaryDirectory(prefix="ucm-fleet-", dir="/dev/shm") as directory:
        yield Path(directory).resolve()


def _boot(scratch: Path) -> None:
    _load_native_file_io(scratch)
    from benchmarks.fleet import server

    server.boot(scratch)
    # vLLM does the same, so that a collection does not walk its start-up's objects.
    gc.freeze()


def _load_native_file_io(scratch: Path) -> None:
    """Without its native module, the peer would do its file I/O in Python, under the GIL."""
    import torch

    if torch.version.cuda is None:
        for name in _CUDA_LIBRARIES:
            empty = ("-x", "c++", os.devnull, f"-Wl,-soname,{name}")
            ctypes.CDLL(str(storage.compile_library(scratch / name, *empty)))
    import vllm.fs_io_C  # noqa: F401


def _map(experiment: Callable[[Case], Result], cases: Sequence[Case], at_once: int) -> list[Result]:
    processes = max(min(at_once, len(cases)), 1)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as forks:
        return list(forks.map(experiment, cases))
