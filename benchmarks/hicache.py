"""A real SGLang server loading a stored prefix, from our backend and from its `file` backend."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import Row, at_least
from benchmarks.sampling import Samples
from tests.block_files import block_files
from tests.cpu_engines.sglang_server import Server
from ucm_adapt.cli.arguments import count
from ucm_adapt.tools.bench.workload import BenchError

PAGE_TOKENS = 64
# The second size is SGLang's default, at which its own backend keeps a file for each token.
PAGE_SIZES = (PAGE_TOKENS, 1)
# This model has as much KV as an 8B model, 128 KiB a token, but needs little compute.
MODEL_SIZES = {"num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 8}
MODEL_SIZES |= {"head_dim": 128, "max_position_embeddings": 4096}
TOKEN_BYTES = 16 * 2 * 8 * 128 * 4
# This code runs in the server. It times SGLang's step from storage to its host pool, which is the
# only part of a hit that depends on the backend.
STOPWATCH = """\
import sys, time, wrapt

def timed(wrapped, _, args, kwargs):
    started = time.perf_counter()
    result = wrapped(*args, **kwargs)
    print(f"stopwatch: {time.perf_counter() - started} s", file=sys.stderr, flush=True)
    return result

@wrapt.when_imported("sglang.srt.managers.cache_controller")
def install(module):
    wrapt.wrap_function_wrapper(module, "HiCacheController._page_transfer", timed)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=count, default=7)
    parser.add_argument(
        "--pages", type=count, default=32, help=f"of {PAGE_TOKENS} tokens, in the prefix"
    )


class BackendComparison:
    """Loads one prompt in one server, whose storage backend is switched for each sample."""

    def __init__(self, server: Server, scratch: Path, prompt: list[int]) -> None:
        self._server, self._scratch, self._prompt = server, scratch, prompt

    def fill(self, name: str) -> None:
        """Has the backend `name` store the prompt."""
        self._attach(name)
        self._server.ask(self._prompt, 1)
        self._detach()

    def load(self, name: str, cold: bool, **settings: Any) -> float:
        """Returns the GB/s of one load. The files are in the page cache unless `cold` is set."""
        self._attach(name, **settings)
        for path in (self._scratch / name).rglob("*"):
            if not path.is_file():
                continue
            if cold:
                _evict(path)
            else:
                path.read_bytes()
        *_, stored = self._server.ask(self._prompt, 1)
        if stored != len(self._prompt) - 1:
            raise BenchError(f"{name} gave {stored} of {len(self._prompt) - 1} tokens")
        self._detach()
        seconds = float(re.findall(r"stopwatch: (\S+) s", self._server.log)[-1])
        return stored * TOKEN_BYTES / seconds / 1e9

    def files(self, name: str) -> int:
        """The number of files in which the backend `name` has the prompt's KV."""
        root = self._scratch / name
        return len(block_files(root) if name == "ucm" else list(root.rglob("*.bin")))

    def _attach(self, name: str, **settings: Any) -> None:
        extra = {"storage_backends": str(self._scratch / name), **settings} if name == "ucm" else {}
        body = {
            "hicache_storage_backend": name,
            "hicache_storage_backend_extra_config_json": json.dumps(extra),
            "hicache_storage_prefetch_policy": "wait_complete",
        }
        self._server.command("/hicache/storage-backend", "PUT", **body)

    def _detach(self) -> None:
        self._server.flush()
        self._server.command("/hicache/storage-backend", "DELETE")


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    from tests.cpu_engines.models import make_model, prompt

    model = make_model(scratch / "model", **MODEL_SIZES)
    for page_tokens in PAGE_SIZES:
        directory = scratch / f"pages-of-{page_tokens}"
        tokens = prompt(args.pages * PAGE_TOKENS + 1)
        yield from _compare(model, directory, tokens, page_tokens, args.rounds)
        shutil.rmtree(directory)


def _compare(
    model: Path, scratch: Path, prompt: list[int], page_tokens: int, rounds: int
) -> Iterator[Row]:
    (scratch / "ucm").mkdir(parents=True)
    (scratch / "sitecustomize.py").write_text(STOPWATCH)
    env = {"PYTHONPATH": str(scratch), "UC_LOGGER_LEVEL": "info"}
    env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(scratch / "file")
    flags = ("--enable-hierarchical-cache", "--context-length", 4096)
    with Server(model, *flags, directory=scratch, block_tokens=page_tokens, env=env) as server:
        comparison = BackendComparison(server, scratch, prompt)
        comparison.fill("ucm")
        comparison.fill("file")
        samples = Samples().collect(
            {
                "ours, cold": lambda: comparison.load("ucm", cold=True),
                "file, cold": lambda: comparison.load("file", cold=True),
                "ours, warm": lambda: comparison.load("ucm", cold=False, io_direct=False),
                "file, warm": lambda: comparison.load("file", cold=False),
                "ours, direct": lambda: comparison.load("ucm", cold=False),
            },
            rounds,
        )
    pages = f"Pages of {page_tokens}"
    files, files_of_peer = comparison.files("ucm"), comparison.files("file")
    yield Row(f"{pages}: store the prefix", "files", files, "`file`", files_of_peer, None)
    for source, ours, file_backend, target in (
        ("from the disk", "ours, cold", "file, cold", at_least(1.5)),
        ("from the page cache, with `io_direct: false`", "ours, warm", "file, warm", at_least(1.5)),
        ("past the page cache, which `file` reads", "ours, direct", "file, warm", None),
    ):
        yield Row(
            f"{pages}: load a prefix {source}",
            "GB/s",
            samples.median(ours),
            "`file`",
            samples.median(file_backend),
            target,
        )
