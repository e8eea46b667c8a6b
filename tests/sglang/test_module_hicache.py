"""The `hicache` patches: a server with our launch line, then one with upstream's, on one store.

Both servers have LoRA adapters.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.block_files import block_files
from tests.cpu_engines.adapters import make_adapter, merged
from tests.cpu_engines.sglang_server import backend
from tests.scenarios import restart
from tests.scenarios.asking import BLOCK, NEW_TOKENS, hit, save, three_blocks
from tests.sglang.launching import serve, serve_with
from tests.waiting import until
from ucm_adapt import cli
from ucm_adapt.chain import TokenChain
from ucm_adapt.model.adapters import adapter_digest, tensors_digest

ADAPTED, NOT_SAVED, FORGED, LAST, PRUNED = map(three_blocks, range(10, 15))


def upstreams_line(store):
    connector = {"storage_backends": store}
    return (
        *("--enable-hierarchical-cache", "--hicache-mem-layout", "page_first"),
        *("--hicache-write-policy", "write_through"),
        *backend(
            {
                "backend_name": "unifiedcache",
                "module_path": "ucm.integration.sglang.unifiedcache_store",
                "class_name": "UnifiedCacheStore",
                "interface_v1": 1,
                "chunk_tokens": BLOCK,
                "kv_connector_extra_config": {
                    "ucm_connector_name": "UcmPipelineStore",
                    "ucm_connector_config": connector,
                },
            },
            "dynamic",
        ),
    )


def lora(**paths):
    named = [f"{name}={path}" for name, path in paths.items()]
    return ("--enable-lora", "--lora-backend", "torch_native", "--lora-paths", *named)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("restart")
    (directory / "store").mkdir()
    return directory


@pytest.fixture(scope="module")
def adapted(model, directory):
    """The two models that result from merging each of two LoRA adapters into the base model."""
    adapters = [make_adapter(directory / f"adapter{seed}", model, seed) for seed in (0, 1)]
    return [merged(directory / f"merged{i}", model, each) for i, each in enumerate(adapters)]


@pytest.fixture(scope="module")
def files(model, directory, adapted):
    store, place = directory / "store", directory / "adapter"
    shutil.copytree(directory / "adapter0", place)
    traces = {"enable_record_traces": True, "trace_directory": directory / "traces"}
    with serve(model, store, *lora(one=place), **traces) as first:
        assert hit(first, model, NOT_SAVED, extra_key="ucm:bypass") == 0
        assert hit(first, model, NOT_SAVED, kv_transfer_params={"ucm_save": False}) == 0
        files = restart.fill(first, model, store)
        save(first, adapted[0], store, ADAPTED, lora_path="one")
        until(lambda: len(trace(directory)) == len(files) + 3)
    assert len(block_files(store)) == 3 * (len(files) + 3), "no opted-out request is saved"
    return files


@pytest.fixture(scope="module")
def server(model, directory, files):
    """The second server. The first server's adapter now has another name and path.

    Other weights have taken over the old name and path. The server also has another
    --context-length, which does not shape this model's KV. It is started as a user would start it,
    so it has another hash seed too.
    """
    place = directory / "adapter"
    shutil.copytree(directory / "adapter1", place, dirs_exist_ok=True)
    flags = (*lora(one=place, moved=directory / "adapter0"), "--enable-metrics")
    flags += ("--context-length", 1000, "--enable-cache-report")
    flags += upstreams_line(directory / "store")
    with serve_with(model, directory, *flags, forked=False) as second:
        yield second


def trace(directory):
    lines = [line for path in directory.glob("traces/*") for line in path.read_text().splitlines()]
    return list(map(json.loads, lines))


class TestAfterARestart(restart.AfterARestart):
    """The order matters: the last two tests take the server out of the shared namespace."""

    def test_another_context_length_joins_the_first_servers_namespace(self, server, directory):
        (manifest,) = directory.glob("store/*/*/manifest.json")
        assert f"namespace {manifest.parent.name}: " in server.log

    def test_an_adapter_is_known_by_its_weights_alone(self, server, model, adapted):
        assert hit(server, model, ADAPTED) == 0
        assert hit(server, adapted[1], ADAPTED, lora_path="one") == 0
        assert hit(server, adapted[0], ADAPTED, lora_path="moved") == 3 * BLOCK

    def test_an_adapters_chunks_are_named_by_its_checkpoint_as_under_vllm(self, files, directory):
        tensors = tensors_digest(load_file(directory / "adapter0" / "adapter_model.safetensors"))
        chain = TokenChain(ADAPTED, adapter=adapter_digest(tensors, 1, torch.float32))
        names = {path.name.split(".")[0] for path in block_files(directory / "store")}
        assert {chain.at(blocks * BLOCK).hex() for blocks in (1, 2, 3)} <= names

    def test_an_extra_key_hits_only_its_own_pages(self, server, model, directory):
        save(server, model, directory / "store", FORGED, extra_key="mine")
        server.flush()
        assert hit(server, model, FORGED, extra_key="yours") == 0
        assert hit(server, model, FORGED, cache_salt="mine") == 0
        assert hit(server, model, FORGED, extra_key="mine") == 3 * BLOCK

    def test_a_request_that_opts_out_loads_nothing(self, server, model):
        server.flush()
        assert hit(server, model, restart.PLAIN, extra_key="ucm:bypass") == 0
        assert hit(server, model, NOT_SAVED, extra_key="ucm:bypass") == 0

    def test_a_client_sees_a_hit_as_cached_tokens_of_the_storage_tier(self, server):
        def cached_tokens():
            body = {"model": "default", "prompt": restart.PLAIN, "max_tokens": 1}
            with server.post("/v1/completions", body | {"return_cached_tokens_details": True}) as r:
                response = json.load(r)
            tiers = response["sglext"]["cached_tokens_details"]
            total = response["usage"]["prompt_tokens_details"]["cached_tokens"]
            return total, tiers["device"], tiers["host"], tiers["storage"]

        server.flush()
        assert cached_tokens() == (3 * BLOCK, 0, 0, 3 * BLOCK)
        assert cached_tokens() == (3 * BLOCK, 3 * BLOCK, 0, 0), "now it is a local hit"

    def test_metrics_count_what_the_engine_got(self, server, model):
        names = ["ucm_hit_tokens_total", "total_prefix_query_tokens_total", "load_blocks_total"]

        def read():
            return [server.metric(f"ucm:{name}") for name in names]

        server.flush()
        until(lambda: read()[2] == server.transferred("load")[0])
        until(lambda: server.metric("ucm:posix_damaged_blocks_total") == len(restart.DAMAGES))
        hit(server, model, restart.PLAIN)
        until(lambda: read()[2] == server.transferred("load")[0])
        server.flush()
        before = read()
        hit(server, model, restart.PLAIN)
        gains = [3 * BLOCK, len(restart.PLAIN), 3]
        until(lambda: read() == [sum(pair) for pair in zip(before, gains, strict=True)])
        assert server.metric("ucm:store_state") == 0

    def test_a_prefix_that_the_store_has_lost_is_saved_again(self, server, model, directory):
        prefix = save(server, model, directory / "store", PRUNED)
        for path in prefix:
            path.unlink()
        longer = PRUNED + three_blocks(20)
        hit(server, model, longer)
        server.flush()
        assert hit(server, model, longer) == 6 * BLOCK

    def test_verify_proves_reuse(self, server, capsys):
        arguments = ["verify", server.url, "--prompts", "2", "--prompt-tokens", "400"]
        assert cli.main(arguments) == 0, capsys.readouterr()
        server.flush()
        assert cli.main([*arguments, "--replay"]) == 0, capsys.readouterr()
        assert cli.main([*arguments, "--replay", "--seed", "1"]) == 1

    def test_a_trace_has_each_requests_lengths(self, server, directory):
        lengths = {(line["input_length"], line["output_length"]) for line in trace(directory)}
        assert lengths == {(len(ADAPTED), NEW_TOKENS)}

    def test_clearing_costs_this_server_its_hits_and_deletes_nothing(
        self, server, model, directory
    ):
        before = set(block_files(directory / "store"))
        manifests = set(directory.glob("store/*/*/manifest.json"))
        server.command("/hicache/storage-backend/clear")
        assert "Failed to clear" not in server.log
        assert "this server shares no pages from now on" in server.log
        server.flush()
        save(server, model, directory / "store", restart.PLAIN)
        assert before < set(block_files(directory / "store"))
        assert set(directory.glob("store/*/*/manifest.json")) == manifests, "or the secret leaks"
        server.flush()
        assert hit(server, model, restart.PLAIN) == 3 * BLOCK

    def test_new_weights_neither_load_nor_save(self, server, adapted):
        server.flush()
        moved = server.transferred("load"), server.transferred("save")
        server.command("/update_weights_from_disk", model_path=str(adapted[0]))
        assert hit(server, adapted[0], restart.PLAIN) == 0
        hit(server, adapted[0], LAST)
        server.flush()
        assert (server.transferred("load"), server.transferred("save")) == moved
        assert "the weights have changed" in server.log
