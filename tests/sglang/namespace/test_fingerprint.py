"""The fingerprint covers all of a model's weights, wherever SGLang keeps them."""

import contextlib
import importlib
import importlib.util
from unittest import mock

import pytest
import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.model import loading
from ucm_adapt.sglang.namespace.fingerprint import fingerprint_weights


def test_paged_experts_are_refused():
    layer = torch.nn.Linear(4, 4)
    before = fingerprint_weights(layer)
    layer.quant_method = object()
    assert fingerprint_weights(layer) == before
    # This is a stand-in, since older releases have no such class, and the real one needs a GPU.
    attributes = {"__module__": "sglang.srt.layers.moe.paged_experts.method"}
    layer.quant_method = type("PagedExpertsMoEMethod", (), attributes)()
    with pytest.raises(UnsupportedError, match="--enable-paged-experts"):
        fingerprint_weights(layer)


def test_a_watched_model_still_shows_its_own_loading_method():
    """--load-format flash_rl looks for a mark on the model's original `load_weights` function."""
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM as Model

    def build():
        torch.nn.Module.__init__(model := object.__new__(Model))
        return model

    assert loading.watch(build).load_weights.__func__ is Model.load_weights


@contextlib.contextmanager
def offloaded(mode, weight):
    """Yields a layer that one of SGLang's own offloaders manages, on one rank and with no GPU."""
    modules = (f"sglang.srt.{package}.offloader" for package in ("layers", "utils"))
    module = importlib.import_module(next(filter(importlib.util.find_spec, modules)))
    layer = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
    layer.weight.fill_(weight)
    one_rank = mock.Mock(tp_size=1, get_rank=lambda: 0, get_world_size=lambda: 1)
    one_rank.malloc = lambda shape, dtype: torch.empty(shape, dtype=dtype)
    getters = ("get_naive_distributed", "get_host_shared_memory_manager", "get_parallel")
    with mock.patch.multiple(module, create=True, **dict.fromkeys(getters, lambda: one_rank)):
        parameter = module._BaseParamOffloader.create(mode, module=layer, param_name="weight")
        parameter.post_init()
    offloader = object.__new__(module.OffloaderV2)
    offloader.offloaders = [mock.Mock(_param_offloaders={"weight": parameter})]
    with mock.patch.object(module, "_instance", offloader):
        yield layer


def test_weights_that_an_offloader_keeps_in_shared_memory_are_read_there():
    def fingerprint(weight):
        with offloaded("shm_cpu", weight) as layer:
            assert layer.weight.is_meta
            return fingerprint_weights(layer)

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


def test_an_offloader_that_drops_the_weights_is_refused():
    with offloaded("meta", 1) as layer, pytest.raises(UnsupportedError, match="offload-mode meta"):
        fingerprint_weights(layer)
