"""The simulator charges every contender for the same bytes, and is never faster than its model."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.fleet import storage
from benchmarks.fleet.contenders import NoCache, Ours, Peer
from benchmarks.fleet.hardware import GPU, NVME, SCALE, TOKEN_BYTES, Storage
from benchmarks.fleet.requests import Arrival
from benchmarks.fleet.simulator import Simulator, in_memory

TOKENS = 2048
LINK = Storage("test", 0.02, 1e9)
FILE_BYTES = 100_000


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    with Simulator(tmp_path_factory.mktemp("simulator")) as simulator:
        yield simulator


def ask_before_and_after_a_restart(contender):
    from benchmarks.fleet.server import serving

    results = []
    with in_memory() as directory:
        for _ in range(2):
            with serving(contender, directory, NVME) as server:
                (answer,) = server.serve([Arrival(0, [7] * (TOKENS + 1), new_tokens=3)])
                server.settle()
                results.append((answer, storage.traffic()))
    return results


@pytest.mark.parametrize(
    "contender",
    [Ours({"lookup_timeout_ms": 30_000}), Peer(), Peer(1024, 4, "REMOTE")],
    ids=str,
)
def test_a_connector_moves_the_modelled_bytes_of_its_tokens(simulator, contender):
    ((miss, saving), (hit, loading)), *_ = simulator.map(
        ask_before_and_after_a_restart, [contender]
    )
    assert (miss.cached_tokens, hit.cached_tokens) == (0, TOKENS)
    assert saving.written_bytes == pytest.approx(TOKENS * TOKEN_BYTES, rel=0.01)
    assert loading.read_bytes == pytest.approx(TOKENS * TOKEN_BYTES, rel=0.01)
    assert hit.first_token_s > TOKENS * TOKEN_BYTES / NVME.bytes_per_s


def test_without_a_cache_the_gpu_computes_every_token(simulator):
    (results,) = simulator.map(ask_before_and_after_a_restart, [NoCache()])
    for answer, traffic in results:
        assert (answer.cached_tokens, answer.new_tokens, traffic.operations) == (0, 3, 0)
        assert answer.first_token_s > TOKENS / GPU.tokens_per_s
        assert answer.last_token_s > TOKENS / GPU.tokens_per_s + 3 * GPU.step_s


def write_files_at_once(count):
    def write(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
        os.write(descriptor, bytes(FILE_BYTES))
        os.close(descriptor)

    with in_memory() as inside, in_memory() as outside, storage.modelled(inside, LINK, 1000):
        started = time.monotonic()
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(write, [inside / str(number) for number in range(count)]))
        write(outside / "unmodelled")
        return time.monotonic() - started, storage.traffic()


def test_writers_share_one_link_and_a_header_is_not_scaled(simulator):
    ((seconds, traffic),) = simulator.map(write_files_at_once, [4])
    written = 4 * (1000 + (FILE_BYTES - 1000) * SCALE)
    assert traffic == storage.Traffic(operations=4 * 3, read_bytes=0, written_bytes=written)
    assert seconds > 3 * LINK.operation_s + written / LINK.bytes_per_s
