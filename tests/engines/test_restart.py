"""Upstream's launch line and YAML on a real server, across a restart."""

import importlib.util
import json

import pytest

from tests.block_files import block_files, files_of, flip_a_byte, forge_zeroed_kv
from tests.cpu_engines.models import reference
from tests.cpu_engines.server import UPSTREAM_MODULE, Hits, Server, connector
from tests.engines.client import complete, correct_hits
from tests.engines.oracle import prompt

BLOCK = 128
YAML = """\
ucm_connectors:
  - ucm_connector_name: UcmNfsStore
    ucm_connector_config:
      storage_backends: {store}
      io_direct: false
"""
PLAIN, DAMAGED, ZEROED, SALTED = (prompt(3 * BLOCK + 20, seed) for seed in range(4))
WHOLE = prompt(2 * BLOCK, seed=4)
CHAT = prompt(BLOCK - 2, seed=5)

V1_RUNNER = "vllm.v1.worker.cpu_model_runner"
RUNNERS = [pytest.param({}, id="default runner")]
if importlib.util.find_spec("vllm.v1.worker.gpu_model_runner"):
    RUNNERS = [
        pytest.param({"VLLM_USE_V2_MODEL_RUNNER": "1"}, id="V2 runner"),
        pytest.param({"VLLM_USE_V2_MODEL_RUNNER": "0"}, id="V1 runner", marks=pytest.mark.full),
    ]


def upstream_server(model, directory, *flags, **env):
    (directory / "store").mkdir(exist_ok=True)
    (directory / "ucm.yaml").write_text(YAML.format(store=directory / "store"))
    config = connector({"UCM_CONFIG_FILE": "ucm.yaml"}, UPSTREAM_MODULE)
    flags = ("--block_size", BLOCK, "--no-enable-prefix-caching", *flags)
    return Server(model, config, *flags, directory=directory, env=env)


@pytest.fixture(scope="class", params=RUNNERS)
def runner(request):
    return request.param


@pytest.fixture(scope="class")
def directory(tmp_path_factory, runner):
    return tmp_path_factory.mktemp("restart")


@pytest.fixture(scope="class")
def server(model, directory, runner):
    with upstream_server(model, directory, PYTHONHASHSEED="1", **runner) as cold:
        for tokens in (PLAIN, DAMAGED, ZEROED, WHOLE, CHAT):
            assert correct_hits(cold, model, tokens).external == 0
        correct_hits(cold, model, SALTED, cache_salt="a")
        cold.await_saved(4 * 3 + 2 + 1)
    env = {"PYTHONHASHSEED": "2", "VLLM_SERVER_DEV_MODE": "1", **runner}
    with upstream_server(model, directory, **env) as restarted:
        yield restarted


class TestAfterARestart:
    """One pair of starts serves all of these. The last one ends the server's hits."""

    def test_the_log_names_the_modules_and_the_failure_policy(self, server, runner):
        if runner:
            is_v1 = runner["VLLM_USE_V2_MODEL_RUNNER"] == "0"
            assert (f"Model runner: {V1_RUNNER}" in server.log) is is_v1
        assert "applied connector" in server.log
        assert "set kv_load_failure_policy to recompute" in server.log

    def test_every_whole_block_hits_with_the_same_answer(self, server, model):
        assert correct_hits(server, model, PLAIN) == Hits(total=3, hbm=0, external=3)
        assert correct_hits(server, model, WHOLE) == Hits(total=2, hbm=0, external=2)
        assert server.transferred("load") == (5, 5 * BLOCK * 3 * 2 * 64 * 4)

    def test_a_chats_next_turn_hits_the_generated_tokens(self, server, model):
        turn = CHAT + reference(model, CHAT, 4).tokens + prompt(9)
        assert correct_hits(server, model, turn).external == 1

    def test_a_salt_hits_only_its_own_blocks(self, server, model):
        assert correct_hits(server, model, SALTED, cache_salt="b").external == 0
        assert correct_hits(server, model, SALTED, cache_salt="a").external == 3

    def test_a_damaged_block_is_recomputed_and_written_again(self, server, model, directory):
        path = files_of(directory / "store", DAMAGED, BLOCK)[1]
        saved = server.transferred("save")[0]
        flip_a_byte(path)
        correct_hits(server, model, DAMAGED)
        assert "1 damaged" in server.log
        server.await_saved(saved + 2)
        assert path.exists()

    def test_the_comparison_goes_red_on_zeroed_kv(self, server, model, directory):
        forge_zeroed_kv(files_of(directory / "store", ZEROED, BLOCK)[1])
        answer, hits = complete(server, ZEROED)
        assert hits.external == 3 and not answer.matches(reference(model, ZEROED, 4))

    def test_prompt_logprobs_cover_the_whole_prompt(self, server):
        body = {"prompt": PLAIN, "max_tokens": 1, "prompt_logprobs": 0, "temperature": 0}
        with server.post("/v1/completions", body) as stream:
            response = json.load(stream)
        assert len(response["choices"][0]["prompt_logprobs"]) == len(PLAIN)
        assert server.hits(response["id"]).external == 0

    def test_a_weight_reload_leaves_the_shared_namespace(self, server, model):
        server.post("/collective_rpc", {"method": "reload_weights"}).close()
        loaded = server.transferred("load")
        correct_hits(server, model, PLAIN)
        assert server.transferred("load") == loaded
        assert "the weights were replaced" in server.log


@pytest.mark.full
def test_tensor_parallel_ranks_hit_after_a_restart(model, tmp_path):
    for external in (0, 3):
        with upstream_server(model, tmp_path, "--tensor-parallel-size", 2) as server:
            assert correct_hits(server, model, PLAIN).external == external
            server.await_saved(2 * (3 - external))
    assert sorted(path.suffix for path in block_files(tmp_path / "store")) == 3 * [".0"] + 3 * [
        ".1"
    ]
