"""A store that the last release writes under SGLang hits on today's code."""

import functools

import pytest

from tests.cpu_engines.adapters import make_adapter, merged
from tests.sglang.launching import UNPATCHED, dynamic, serve, serve_with
from tests.upgrade import scenario
from tests.upgrade.scenario import Request


def reset(server):
    server.flush()


@pytest.fixture
def upgrade(last_release, store):
    def upgrade(launch, requests):
        scenario.hits_in_full_after_an_upgrade(launch, reset, last_release, store, requests)

    return upgrade


def launcher(model, store, *flags, **options):
    # The last release does not know chunk_tokens, so both servers go without it.
    serving = functools.partial(serve, model, store, *flags, chunk_tokens=None, **options)
    return lambda env, **settings: serving(env=env, **settings)


def test_old_and_new_servers_share_a_directory(last_release, store, model):
    scenario.old_and_new_share_a_directory(
        launcher(model, store), reset, last_release, store, model
    )


@pytest.mark.full
def test_a_hybrid_model_with_pages_of_one_token(upgrade, store, model_of):
    model = model_of("short convolution")
    upgrade(launcher(model, store, hybrid=True), [Request(0, {}, model)])


@pytest.mark.full
def test_two_ranks(upgrade, store, model):
    upgrade(launcher(model, store, ranks=2), [Request(0, {}, model)])


@pytest.mark.full
def test_an_adapter_a_salt_and_an_extra_key(upgrade, store, model, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model, seed=1)
    flags = ("--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"poet={adapter}")
    requests = [
        Request(0, {"cache_salt": "a"}, model),
        Request(1, {"extra_key": "a"}, model),
        Request(2, {"lora_path": "poet"}, merged(tmp_path / "merged", model, adapter)),
    ]
    upgrade(launcher(model, store, *flags), requests)


@pytest.mark.full
def test_a_launch_without_patches(upgrade, store, model):
    def launch(env, **settings):
        flags = dynamic(storage_backends=store, **settings)
        return serve_with(model, store.parent, *flags, env=UNPATCHED | env)

    upgrade(launch, [Request(0, {}, model)])
