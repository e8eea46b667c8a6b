"""Each patch, with and without it, on the release's own classes."""

import contextlib

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from tests.block_files import block_files
from tests.cpu_engines.server import UPSTREAM_MODULE, connector
from tests.engines.harness import BLOCK, is_needed, patches
from tests.engines.oracle import prompt
from ucm_adapt.errors import ConfigError
from ucm_adapt.vllm.connector import UCMConnector


def resolve(config):
    return KVConnectorFactory.get_connector_class(KVTransferConfig(**config))


@pytest.mark.parametrize("module_path", [None, UPSTREAM_MODULE])
def test_the_connector_is_found_only_with_its_patch(store, module_path):
    config = connector({"storage_backends": str(store)}, module_path)
    with patches():
        assert resolve(config) is UCMConnector
    with pytest.raises((ValueError, ModuleNotFoundError), match=r"UCMConnector|'ucm'"):
        resolve(config)


def test_other_connectors_are_found_as_before():
    with patches():
        found = resolve({"kv_connector": "MultiConnector", "kv_role": "kv_both"})
    assert found.__name__ == "MultiConnector"


def test_upstreams_other_connectors_are_refused_by_name():
    config = connector({}, "ucm.integration.vllm.blend_connector")
    with patches(), pytest.raises(ConfigError, match="no UCMBlendConnector"):
        resolve(config | {"kv_connector": "UCMBlendConnector"})


@pytest.mark.parametrize("patched", [True, False])
def test_a_weight_reload_stops_the_cache_only_with_its_patch(start, store, template, patched):
    engine = start()
    engine.answer(prompt(2 * BLOCK + 1))
    with patches() if patched else contextlib.nullcontext():
        template.worker.reload_weights()
    # The first is planned before the scheduler has heard, and the second after.
    for blocks in (4, 6):
        assert (engine.answer(prompt(blocks * BLOCK + 1)).given == 0) is patched
    assert len(block_files(store)) == (2 if patched else 6)


def test_two_children_with_handshakes_need_their_patches(start, two_children):
    with patches():
        assert start(kv_transfer=two_children).answer(prompt(BLOCK + 1)).given == 0
    needed = is_needed("connector", "gather_child_handshakes")
    with pytest.raises(ConfigError) if needed else contextlib.nullcontext():
        assert start(kv_transfer=two_children).answer(prompt(BLOCK + 1)).given == BLOCK


@pytest.mark.parametrize("patched", [True, False])
def test_weights_changed_by_any_call_stop_the_cache_only_with_its_patch(start, template, patched):
    def scale(factor):
        def call(worker):
            next(worker.get_model().parameters()).data.mul_(factor)

        template.core.collective_rpc(call)

    engine, tokens = start(), prompt(2 * BLOCK + 1)
    engine.answer(tokens)
    with patches() if patched else contextlib.nullcontext():
        scale(1)
        assert engine.answer(tokens).given == 2 * BLOCK
        scale(2)
        try:
            assert (engine.answer(tokens).given == 0) is patched
        finally:
            scale(0.5)
