"""A store that the last release writes under vLLM hits on today's code."""

import functools

import pytest

from tests.cpu_engines.adapters import make_adapter, merged
from tests.cpu_engines.models import make_model
from tests.cpu_engines.server import Server, connector
from tests.scenarios.asking import BLOCK
from tests.upgrade import scenario
from tests.upgrade.scenario import Request

# Forking is quicker, and the development mode has the route that resets the prefix cache.
VARIABLES = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_SERVER_DEV_MODE": "1"}


def serve(model, store, flags, env, **settings):
    config = connector({"storage_backends": str(store), **settings})
    flags = ("--block-size", BLOCK, "--enable-prefix-caching", *flags)
    return Server(model, config, *flags, directory=store.parent, env=VARIABLES | env)


def reset(server):
    server.post("/reset_prefix_cache", {}).close()


@pytest.fixture
def upgrade(last_release, store):
    def upgrade(model, *flags, requests=None, **settings):
        launch = functools.partial(serve, model, store, flags)
        requests = requests or [Request(0, {}, model)]
        scenario.hits_in_full_after_an_upgrade(
            launch, reset, last_release, store, requests, **settings
        )

    return upgrade


def test_old_and_new_servers_share_a_directory(last_release, store, model):
    launch = functools.partial(serve, model, store, ())
    scenario.old_and_new_share_a_directory(launch, reset, last_release, store, model)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["short convolution", "gated delta", "sliding window"])
def test_a_model_with_several_cache_groups(upgrade, model_of, kind):
    upgrade(model_of(kind))


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("dense", {}), ("dense", {"num_key_value_heads": 1}), ("mla", {})],
    ids=["a head for each", "one head", "mla"],
)
def test_two_ranks(upgrade, tmp_path, kind, sizes):
    upgrade(make_model(tmp_path / "model", kind, **sizes), "--tensor-parallel-size", 2)


@pytest.mark.full
def test_an_adapter_and_a_salt_in_compressed_blocks(upgrade, model, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model, seed=1)
    requests = [
        Request(0, {}, model),
        Request(1, {"cache_salt": "a"}, model),
        Request(2, {"model": "poet"}, merged(tmp_path / "merged", model, adapter)),
    ]
    flags = ("--enable-lora", "--lora-modules", f"poet={adapter}")
    upgrade(model, *flags, requests=requests, store_pipeline="Compress|Posix")
