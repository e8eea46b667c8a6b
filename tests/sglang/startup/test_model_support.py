"""What the model that SGLang builds has to show us: fixed scales, and all of its weights."""

import contextlib
import importlib
import importlib.util
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from tests.cpu_engines.models import make_model
from tests.sglang.launching import serve
from tests.sglang.startup.test_refusals import log_of_failed
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.model import loading
from ucm_adapt.sglang.namespace.fingerprint import fingerprint_weights
from ucm_adapt.sglang.startup import model_support

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}


@pytest.mark.full
def test_long_rope_is_refused_with_a_length_that_works(tmp_path, store):
    log = log_of_failed(serve(make_model(tmp_path / "model", rope_parameters=LONG_ROPE), store))
    assert re.search("with LongRoPE at a length of 1024.* Pass --context-length 128 or less", log)


def test_gemmas_copy_of_dynamic_rope_is_refused_where_it_rescales():
    from sglang.srt.models.gemma3_causal import Gemma3RotaryEmbedding

    dynamic = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}
    config = transformers.LlamaConfig(max_position_embeddings=128, rope_parameters=dynamic)
    layer = Gemma3RotaryEmbedding(config)
    model_support.require_fixed_scales(layer, SimpleNamespace(context_len=128))
    with pytest.raises(UnsupportedError, match=r"dynamic RoPE.* --context-length 128 or less"):
        model_support.require_fixed_scales(layer, SimpleNamespace(context_len=129))


def test_attention_that_goes_by_a_requests_length_is_refused():
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    def is_refused(name):
        with contextlib.suppress(UnsupportedError):
            return bool(model_support.require_plain_attention([name]))
        return True

    refused = set(filter(is_refused, ATTENTION_BACKENDS))
    known = {"minicpm_flashattn", "minicpm_flashinfer", "dual_chunk_flash_attn"}
    assert set() != refused == known & ATTENTION_BACKENDS.keys()


def test_paged_experts_are_refused():
    layer = torch.nn.Linear(4, 4)
    before = fingerprint_weights(layer)
    layer.quant_method = object()
    assert fingerprint_weights(layer) == before
    # A stand-in, since older releases have no such class, and the real one needs a GPU.
    home = {"__module__": "sglang.srt.layers.moe.paged_experts.method"}
    layer.quant_method = type("PagedExpertsMoEMethod", (), home)()
    with pytest.raises(UnsupportedError, match="--enable-paged-experts"):
        fingerprint_weights(layer)


def test_a_watched_model_still_shows_its_own_loading_method():
    """--load-format flash_rl goes by a mark that has to be on that very function."""
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM as Model

    def build():
        torch.nn.Module.__init__(model := object.__new__(Model))
        return model

    assert loading.watch(build).load_weights.__func__ is Model.load_weights


@contextlib.contextmanager
def offloaded(mode, weight):
    """A layer under one of SGLang's own offloaders, alone in its group and with no GPU."""
    homes = (f"sglang.srt.{home}.offloader" for home in ("layers", "utils"))
    module = importlib.import_module(next(filter(importlib.util.find_spec, homes)))
    layer = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
    layer.weight.fill_(weight)
    alone = mock.Mock(tp_size=1, get_rank=lambda: 0, get_world_size=lambda: 1)
    alone.malloc = lambda shape, dtype: torch.empty(shape, dtype=dtype)
    getters = ("get_naive_distributed", "get_host_shared_memory_manager", "get_parallel")
    with mock.patch.multiple(module, create=True, **dict.fromkeys(getters, lambda: alone)):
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
