"""Two vLLM servers that share no directory and no loopback. All the tests use the same pair."""

import contextlib
import itertools
import json
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cpu_engines.models import reference
from tests.cpu_engines.server import Hits, Server, connector
from tests.engines.support.client import complete
from tests.engines.support.oracle import prompt
from tests.mooncake.cluster import Cluster
from tests.mooncake.servers import network
from tests.waiting import until
from ucm_adapt.cli import main

pytestmark = pytest.mark.full

BLOCK, BLOCKS = 32, 3
prompts = (prompt(BLOCKS * BLOCK + 5, seed) for seed in itertools.count())


class Machine:
    """A vLLM server in a network namespace of its own."""

    def __init__(self, host, model, server):
        self.host, self.server, self._model = host, server, model

    def start(self):
        with self.host.entered():
            self.server.__enter__()

    def ask(self, tokens, headers=()):
        with self.host.entered():
            return complete(self.server, tokens, headers=headers)

    def loads(self, tokens):
        """Send a request, check its answer, and return the number of blocks that were loaded."""
        name = uuid.uuid4().hex
        answer, self.hits = self.ask(tokens, {"X-Request-Id": name})
        assert answer.matches(reference(self._model, tokens, 4))
        lines = re.findall(rf"load for request_id: cmpl-{name}.*, blocks: (\d+)", self.server.log)
        return sum(map(int, lines))


@pytest.fixture(scope="module")
def hosts():
    with network.hosts(3) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def cluster(hosts, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts[0].address) as cluster:
        with hosts[0].entered():
            cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def machines(hosts, cluster, model, tmp_path_factory):
    """The two servers. They lend no memory, so that every block is on the storage node."""
    settings = {"master_server_address": cluster.address, "global_segment_size_gb": 0}
    flags = ("--block_size", BLOCK, "--no-enable-prefix-caching")
    machines = []
    for host in hosts[1:]:
        config = connector(settings | {"store_pipeline": "Mooncake"})
        server = Server(model, config, *flags, directory=tmp_path_factory.mktemp("server"))
        machines.append(Machine(host, model, server))
    with contextlib.ExitStack() as running:

        def start(machine):
            machine.start()
            running.push(machine.server)

        with ThreadPoolExecutor() as threads:
            list(threads.map(start, machines))
        yield machines


def shares(writer, reader):
    """Whether the reader loads the whole of a new prompt that the writer has just seen."""
    tokens, saved = next(prompts), writer.server.transferred("save")[0]
    assert writer.loads(tokens) == 0
    deadline = time.monotonic() + 2
    while writer.server.transferred("save")[0] < saved + BLOCKS and time.monotonic() < deadline:
        time.sleep(0.05)
    return reader.loads(tokens) == BLOCKS


@contextlib.contextmanager
def traffic(machine, model):
    """Repeats one request throughout. Every answer has to be right."""
    tokens, stop, answers = next(prompts), threading.Event(), []

    def repeat():
        while not stop.wait(0.05):
            answers.append(machine.ask(tokens)[0])

    with ThreadPoolExecutor() as threads:
        running = threads.submit(repeat)
        try:
            until(lambda: len(answers) > 2 or running.done())
            yield answers
        finally:
            stop.set()
        running.result()
    expected = reference(model, tokens, 4)
    assert all(answer.matches(expected) for answer in answers)


def test_each_server_hits_the_others_blocks_with_the_same_output(machines, cluster):
    for writer, reader in itertools.permutations(machines):
        assert f" in {cluster.address}, by Mooncake" in writer.server.log
        until(lambda: shares(writer, reader))  # noqa: B023
        assert reader.hits == Hits(total=BLOCKS, hbm=0, external=BLOCKS)


def test_verify_names_mooncake_as_the_tier(machines, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = ("--prompts", "1", "--prompt-tokens", "100", "--format", "json")
    for machine, flags in zip(machines, ((), ("--replay",)), strict=True):
        with machine.host.entered():
            status = main(["verify", machine.server.url, *options, *flags])
        report = json.loads(capsys.readouterr().out)
        assert (status, report["tiers"]) == (0, {"mooncake": BLOCKS}), report


@pytest.mark.parametrize("victim", ["master", "node"])
def test_a_kill_costs_hits_and_nothing_else(machines, cluster, hosts, model, victim):
    first, second = machines
    daemon, stored = getattr(cluster, victim), next(prompts)
    first.loads(stored)
    until(lambda: second.loads(stored) == BLOCKS)

    with traffic(first, model) as answers:
        daemon.kill()
        assert second.loads(stored) == 0
        assert not shares(first, second)
        with hosts[0].entered():
            daemon.start()
        back = time.monotonic()
        until(lambda: shares(first, second) and shares(second, first))
        seconds = time.monotonic() - back
    print(f"\n{victim}: hits both ways {seconds:.1f} s after its start; {len(answers)} answers")
    # What was lost is saved again.
    until(lambda: first.loads(stored) == second.loads(stored) == BLOCKS)
