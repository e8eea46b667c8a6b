"""Models and attention backends whose KV depends on a request's length are refused."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import transformers

from tests.cpu_engines.models import make_model
from tests.sglang.launching import log_of_failed, serve
from ucm_adapt.errors import UnsupportedError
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
