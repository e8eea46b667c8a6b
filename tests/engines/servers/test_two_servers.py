"""A producer and a consumer behind vllm-router, set up as in docs/operations.md."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import dashboard
from tests.block_files import block_files, flip_a_byte, forge_zeroed_kv
from tests.cpu_engines.models import Answer, reference
from tests.cpu_engines.server import Server, connector
from tests.engines.support.client import complete
from tests.engines.support.oracle import prompt
from ucm_adapt.cli import main

pytestmark = pytest.mark.full

BLOCK = 32


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def servers(model, shared, tmp_path_factory):
    def serve(role):
        config = connector({"storage_backends": str(shared), "posix_capacity_gb": 1})
        env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        options = {"directory": tmp_path_factory.mktemp(role), "env": env}
        return Server(model, config | {"kv_role": role}, "--block-size", BLOCK, **options)

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            both = list(pool.map(stack.enter_context, map(serve, ("kv_producer", "kv_consumer"))))
        yield both


@pytest.fixture
def router(servers):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = str(a.getsockname()[1]), str(b.getsockname()[1])
    command = [
        *(sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"),
        *("--prefill", servers[0].url, "--decode", servers[1].url),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    with subprocess.Popen(command) as process:
        try:
            while True:
                assert process.poll() is None, "the router did not start"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def without_a_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def streamed(url, model, tokens):
    body = {"model": str(model), "prompt": tokens, "max_tokens": 6, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    answer = Answer([], [])
    with urllib.request.urlopen(request, timeout=120) as stream:
        for event in (json.loads(line[5:]) for line in stream if line.startswith(b"data: {")):
            for choice in event["choices"]:
                answer.tokens += choice["token_ids"]
                answer.logprobs += choice["logprobs"]["token_logprobs"]
    return answer, event["id"]


def test_two_servers_answer_as_one_and_the_consumer_computes_a_block_at_most(
    servers, router, model
):
    prefill, decode = servers
    for seed, length in enumerate((6 * BLOCK + 7, 4 * BLOCK)):
        tokens = prompt(length, seed)
        answer, request_id = streamed(router, model, tokens)
        assert decode.hits(request_id) == (length // BLOCK, 0, length // BLOCK)
        alone, hits = complete(
            prefill, tokens, 6, cache_salt="alone", kv_transfer_params={"ucm_save": False}
        )
        assert hits.hbm == hits.external == 0
        assert answer.matches(alone) and answer.matches(reference(model, tokens, 6))
    asked, hit = (decode.metric(f"ucm:{n}_tokens_total") for n in ("total_prefix_query", "ucm_hit"))
    assert asked - hit == 7 + 1
    assert decode.metric("ucm:handoff_wait_duration_ms_count") == 2
    for name in ("handoff_missed", "connector_load_invalid_blocks", "save_blocks"):
        assert decode.metric(f"ucm:{name}_total") == 0


def test_verify_passes_only_on_true_reuse(servers, shared, capsys):
    prefill, decode = servers

    def verify(server, seed, *flags):
        options = ["--seed", str(seed), "--prompts", "1", "--prompt-tokens", "100", *flags]
        status = main(["verify", server.url, "--format", "json", *options])
        report = json.loads(capsys.readouterr().out)
        failed = [check["name"] for check in report["checks"] if not check["passed"]]
        assert status == bool(failed)
        return failed, report

    def stored(seed):
        before = block_files(shared)
        failed, report = verify(prefill, seed)
        assert not failed and report["tiers"] == {"cache": 3, "posix": 3}
        return sorted(set(block_files(shared)).difference(before))

    stored(1)
    failed, report = verify(decode, 1, "--replay")
    assert not failed and report["tiers"]["posix"] == 3
    assert verify(decode, 2, "--replay")[0] == ["hits", "loads"]
    flip_a_byte(stored(3)[0])
    assert verify(decode, 3, "--replay")[0] == ["loads"]
    forge_zeroed_kv(stored(4)[0])
    assert verify(decode, 4, "--replay")[0] == ["answers"]


def test_the_dashboard_asks_only_for_what_a_server_exports(servers):
    complete(servers[0], prompt(2 * BLOCK, seed=9), 2)
    with urllib.request.urlopen(f"{servers[0].url}/metrics") as stream:
        page = stream.read().decode()
    assert dashboard.unanswered(page) == set()
    assert dashboard.unanswered(page.replace("ucm:load_", "ucm:lode_")) == {
        "ucm:load_bytes_total",
        "ucm:load_duration_ms_bucket",
    }
