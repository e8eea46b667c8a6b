"""Upstream's launch line and YAML on a real server, across a restart."""

import importlib.util
import json

import pytest

from tests.cpu_engines.models import reference
from tests.cpu_engines.server import UPSTREAM_MODULE, Hits, Server, connector
from tests.engines.support.client import correct_hits
from tests.engines.support.oracle import prompt
from tests.scenarios import restart
from tests.scenarios.asking import BLOCK, save
from tests.scenarios.restart import PLAIN

YAML = """\
ucm_connectors:
  - ucm_connector_name: UcmNfsStore
    ucm_connector_config:
      storage_backends: {store}
      io_direct: false
"""
WHOLE = prompt(2 * BLOCK, seed=10)
CHAT = prompt(BLOCK - 2, seed=11)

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
def files(model, directory, runner):
    with upstream_server(model, directory, PYTHONHASHSEED="1", **runner) as cold:
        save(cold, model, directory / "store", WHOLE, blocks=2)
        save(cold, model, directory / "store", CHAT, blocks=1)
        return restart.fill(cold, model, directory / "store")


@pytest.fixture(scope="class")
def server(model, directory, runner, files):
    env = {"PYTHONHASHSEED": "2", "VLLM_SERVER_DEV_MODE": "1", **runner}
    with upstream_server(model, directory, "--enable-prompt-tokens-details", **env) as restarted:
        yield restarted


class TestAfterARestart(restart.AfterARestart):
    """These tests share one restart. The last test stops the server from hitting."""

    def test_the_log_names_the_modules_and_the_failure_policy(self, server, runner):
        if runner:
            is_v1 = runner["VLLM_USE_V2_MODEL_RUNNER"] == "0"
            assert (f"Model runner: {V1_RUNNER}" in server.log) is is_v1
        assert "applied connector" in server.log
        assert "set kv_load_failure_policy to recompute" in server.log

    def test_a_prompt_of_whole_blocks_hits_them_all(self, server, model):
        assert correct_hits(server, model, WHOLE) == Hits(total=2, hbm=0, external=2)

    def test_a_client_sees_a_hit_as_cached_tokens(self, server):
        def cached_tokens(tokens):
            with server.post("/v1/completions", {"prompt": tokens, "max_tokens": 1}) as stream:
                return json.load(stream)["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached_tokens(PLAIN) == 3 * BLOCK
        assert cached_tokens(WHOLE) == 2 * BLOCK - 1, "the last token is always computed"
        assert cached_tokens(prompt(BLOCK // 2, seed=12)) == 0

    def test_a_chats_next_turn_hits_the_generated_tokens(self, server, model):
        turn = CHAT + reference(model, CHAT, 4).tokens + prompt(9)
        assert correct_hits(server, model, turn).external == 1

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
