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


def test_a_watched_model_still_shows_its_own_loading_method():
    """--load-format flash_rl looks for a mark on the model's original `load_weights` function."""
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM as Model

    def build():
        torch.nn.Module.__init__(model := object.__new__(Model))
        return model

    assert loading.watch(build).load_weights.__func__ is Model.load_weights


def shard_without_a_gpu(module, parameter):
    """Replaces the sharded offloader's `post_init`, which needs a GPU, for a single rank."""
    parameter.sharded_param_handles = [parameter._param.data.clone()]
    module._move_param_to_meta(parameter._module, parameter._param_name)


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
    stand_ins = dict.fromkeys(getters, lambda: one_rank)
    stand_ins["_empty_strided_like"] = lambda like, **_: torch.empty_like(like, device="cpu")
    stand_ins["_instance"] = offloader = object.__new__(module.OffloaderV2)
    with mock.patch.multiple(module, create=True, **stand_ins):
        parameter = module._BaseParamOffloader.create(mode, module=layer, param_name="weight")
        if mode == "sharded_gpu":
            shard_without_a_gpu(module, parameter)
        else:
            parameter.post_init()
        offloader.offloaders = [mock.Mock(_param_offloaders={"weight": parameter})]
        yield layer


@pytest.mark.parametrize("mode", ["shm_cpu", "sharded_gpu"])
def test_offloaded_weights_are_read_where_the_offloader_keeps_them(mode):
    def fingerprint(weight):
        with offloaded(mode, weight) as layer:
            assert layer.weight.is_meta
            return fingerprint_weights(layer)

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


def test_an_offloader_that_drops_the_weights_is_refused():
    with offloaded("meta", 1) as layer, pytest.raises(UnsupportedError, match="offload-mode meta"):
        fingerprint_weights(layer)
