"""A real server answers correctly under shared prefixes, preemption, aborts and bad storage."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.faults import Faults
from tests.cpu_engines.models import Answer, is_greedy_answer, make_model
from tests.cpu_engines.server import Server, connector
from tests.engines.support.oracle import prompt
from tests.mounts.fuse_mount import Mount

BLOCK = 32
CLIENTS = 8
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # A forked engine starts sooner.
POOL_BLOCKS = {"dense": 16, "gated delta": 24}


def workload(seed, count):
    """Yields each request's body, and the seconds after which its client disconnects, or None."""
    rng = random.Random(seed)
    documents = [prompt(4 * BLOCK, rng.random()) for _ in range(6)]
    for _ in range(count):
        shared = rng.choice(documents)[: BLOCK * rng.randint(1, 4)]
        # Preemption happens when an answer needs a new block, so most prompts end near a block's
        # end.
        own = prompt(rng.choice([2, BLOCK - 2, BLOCK - 1, BLOCK - 1, BLOCK]), rng.random())
        body = {"prompt": shared + own, "max_tokens": rng.randint(1, 5), "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        yield body, rng.uniform(0, 0.5) if rng.random() < 0.1 else None


def send(server, body, abort_after):
    if abort_after is not None:
        with server.post("/v1/completions", body | {"stream": True, "max_tokens": 40}):
            return time.sleep(abort_after)
    with server.post("/v1/completions", body) as stream:
        (choice,) = json.load(stream)["choices"]
    assert len(choice["token_ids"]) == body["max_tokens"]
    return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])


def await_idle(server):
    give_up = time.monotonic() + 60
    busy = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    while any(held := [server.metric(f"vllm:{name}") for name in busy]):
        assert time.monotonic() < give_up, dict(zip(busy, held, strict=True))
        time.sleep(0.2)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mode", ["whole", "layerwise"])
@pytest.mark.parametrize("kind", ["dense", "gated delta"], ids=["plain", "hybrid"])
def test_no_wrong_answer_failure_hang_or_leak(tmp_path, pytestconfig, kind, mode):
    seed, count = pytestconfig.getoption("seed"), pytestconfig.getoption("requests")
    model, store = make_model(tmp_path / "model", kind), tmp_path / "store"
    store.mkdir()
    requests = list(workload(seed, count))
    flags = ("--block-size", BLOCK, "--max-model-len", 256, "--max-num-seqs", CLIENTS)
    flags += ("--enable-prefix-caching", "--num-gpu-blocks-override", POOL_BLOCKS[kind])
    with Mount(store, tmp_path / "mount") as mount:
        settings = {"storage_backends": str(mount.point), "use_layerwise": mode == "layerwise"}
        # The memory tier holds only a few blocks, so that most hits have to read the files.
        settings |= {"timeout_ms": 1500, "cache_buffer_capacity_gb": 0.0005}
        settings["chunk_tokens"] = 2 * BLOCK  # so that these short prompts have chunks and tails
        with Server(model, connector(settings), *flags, directory=tmp_path, env=FORK) as server:
            with Faults(store, mount, seed) as faults, ThreadPoolExecutor(CLIENTS) as clients:
                answers = list(
                    clients.map(lambda r: faults.inject_one() or send(server, *r), requests)
                )
            await_idle(server)
            preemptions, log = server.metric("vllm:num_preemptions_total"), server.log

    answered = [(body, each) for (body, _), each in zip(requests, answers, strict=True) if each]
    wrong = [body for body, each in answered if not is_greedy_answer(model, body["prompt"], each)]
    seen = {
        **faults.counts,
        "aborted": count - len(answered),
        "preemptions": int(preemptions),
        "sound loads": len(re.findall(r"\] load.* for request_id.*, blocks: [1-9]", log)),
        "reports of failed loads": log.count("fell short"),
    }
    if mode == "layerwise":
        seen["loads by layer"] = len(re.findall(r"load by layer .*, blocks: [1-9]", log))
    print(f"\n{kind}, {mode}: {len(answered)} answers, {len(wrong)} wrong; {seen}")
    assert not wrong
    assert "Traceback" not in log.partition("Application startup complete")[2]
    assert all(seen.values()), "the run was too mild to show anything"
