"""Saves to a store that is full from the start: at its capacity, or on a disk with no space."""

from __future__ import annotations

import argparse
import json
import logging.handlers
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.network import full_store
from benchmarks.network.full_store import FILE_BYTES, LLAMA_8B, LLAMA_70B, Model, Run
from benchmarks.results import Row, at_least, at_most
from ucm_adapt.cli.arguments import count
from ucm_adapt.log import logger
from ucm_adapt.tools.bench.workload import BenchError

# A warning counts as one at start-up only if it comes this soon after the stores are opened.
_START_UP_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--saving-seconds",
        type=count,
        default=30,
        help="of each run on a full store; in 30 s a 70B writes 18%% of the capacity, an 8B 7%%",
    )


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    def run(model: Model, format_1: bool, servers: int = 1, limited: bool = True) -> Run:
        (root := scratch / "store").mkdir()
        remaining = full_store.fill(root, model, format_1)
        capacity, seconds = (model.files * FILE_BYTES, args.saving_seconds) if limited else (0, 2)
        result = full_store.serve(root, model, servers, capacity, seconds, remaining)
        print(f"  {model.name}, {servers * model.ranks} writers: {result}", file=sys.stderr)
        shutil.rmtree(root)
        return result

    for model in (LLAMA_8B, LLAMA_70B):
        chunks, blocks = run(model, format_1=False), run(model, format_1=True)
        yield _saved(f"Saved on a full store, {model.name}", chunks.saved_percent)
        yield _saved(f"Saved on a store full of format 1, {model.name}", blocks.saved_percent)
        yield _peak(f"Peak use of a store full of format 1, {model.name}", model, blocks)
        unlimited = run(model, format_1=False, limited=False).operations_per_file
        work = f"File operations for each file saved on a full store, {model.name}"
        yield Row(work, "calls", chunks.operations_per_file, "no capacity", unlimited, None)

    for writers in (32, 256):
        result = run(LLAMA_70B, format_1=False, servers=writers // LLAMA_70B.ranks)
        yield _peak(f"Peak use with {writers} writers", LLAMA_70B, result)
        yield _saved(f"Saved with {writers} writers", result.saved_percent)

    saved_percent, warnings = _on_a_full_disk(scratch, args.saving_seconds)
    yield _saved("Saved when the disk has filled before the capacity", saved_percent)
    yield Row("Start-up warnings about that disk", "lines", warnings, "wanted", 1, at_least(1))


def _saved(work: str, percent: float) -> Row:
    return Row(work, "%", percent, "offered", 100, at_least(0.99))


def _peak(work: str, model: Model, run: Run) -> Row:
    gibibytes = 500 * run.peak_bytes / (model.files * FILE_BYTES)
    return Row(work, "GiB", gibibytes, "the capacity", 500, at_most(1.05))


def _on_a_full_disk(point: Path, seconds: int) -> tuple[float, int]:
    """Runs `_fill_a_disk_and_serve` in a process that may mount a file system of its own."""
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    command = [*private, sys.executable, "-m", __name__, str(point), str(seconds)]
    child = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if child.returncode:
        raise BenchError("the run on a small tmpfs failed; it needs user namespaces")
    saved_percent, warnings = json.loads(child.stdout)
    return saved_percent, warnings


def _fill_a_disk_and_serve(point: Path, seconds: int) -> tuple[float, int]:
    """The disk has room for half of the capacity, and not one byte of it is free."""
    disk_bytes = LLAMA_8B.files * FILE_BYTES
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_bytes}", "none", point], check=True)
    remaining = full_store.fill(point, LLAMA_8B, format_1=False, linked=False)
    logger.addHandler(log := logging.handlers.BufferingHandler(1000))
    due = time.time() + _START_UP_S
    run = full_store.serve(point, LLAMA_8B, 1, 2 * disk_bytes, seconds, remaining)
    early = [record.getMessage() for record in log.buffer if record.created <= due]
    return run.saved_percent, sum("has room for" in message for message in early)


if __name__ == "__main__":
    print(json.dumps(_fill_a_disk_and_serve(Path(sys.argv[1]), int(sys.argv[2]))))
