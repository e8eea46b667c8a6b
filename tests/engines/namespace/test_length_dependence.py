"""Models whose KV depends on the length of a forward pass, or on the server's own length."""

import json
from unittest import mock

import pytest
import torch
import transformers
from vllm.model_executor.layers.rotary_embedding import get_rope

from tests.cpu_engines import models
from tests.cpu_engines.models import make_model, prompt
from tests.cpu_engines.server import Server, connector
from tests.engines.support.llm import running_llm
from tests.engines.support.namespaces import namespace_id
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.model import length_scaling
from ucm_adapt.vllm.namespace import derived

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
LLAMA_4 = {
    "attention_chunk_size": None,
    "layer_types": ["full_attention"] * 3,
    "no_rope_layers": [1, 0, 0],
    "moe_layers": [],
    "interleave_moe_layer_step": 0,
    "intermediate_size_mlp": 128,
    "floor_scale": 32,
    "max_position_embeddings": 65536,
}


def rotary_layer(parameters):
    sizes = models.SIZES | {"max_position_embeddings": 256, "rope_parameters": dict(parameters)}
    layers = transformers.models.llama.modeling_llama
    return layers.LlamaRotaryEmbedding(transformers.LlamaConfig(**sizes))


def is_refused(layer, length, name="rotary_emb"):
    try:
        length_scaling.require_fixed_scales(torch.nn.ModuleDict({name: layer}), length, "--length")
    except UnsupportedError:
        return True
    return False


def is_a_prefix_changed(parameters, length):
    def angles(tokens):
        return rotary_layer(parameters)(torch.zeros(1), torch.arange(tokens)[None])[0][0, :100]

    return not torch.allclose(angles(100), angles(length))


@pytest.mark.parametrize("length", [128, 129, 256, 257])
@pytest.mark.parametrize(
    "rope_type", ["default", *transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS]
)
def test_every_rope_of_transformers_is_refused_exactly_where_it_rescales(rope_type, length):
    parameters = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} | LONG_ROPE | DYNAMIC
    parameters["rope_type"] = rope_type
    assert is_refused(rotary_layer(parameters), length) == is_a_prefix_changed(parameters, length)


def test_an_encoders_rope_and_vllms_own_are_accepted(template):
    from vllm.config import set_current_vllm_config

    assert not is_refused(rotary_layer(DYNAMIC), 1024, name="vision_tower")
    with set_current_vllm_config(template.core.vllm_config):
        for parameters in (DYNAMIC, LONG_ROPE):
            assert not is_refused(get_rope(32, 256, rope_parameters=parameters), 1024)


def test_a_models_own_dynamic_rope_is_known_by_its_class():
    attributes = {"__module__": "transformers_modules.internlm2"}
    layer = type("InternLM2DynamicNTKScalingRotaryEmbedding", (torch.nn.Module,), attributes)()
    assert is_refused(layer, 16)  # The layer does not say from which length it rescales.
    layer.max_position_embeddings = 256
    assert (is_refused(layer, 256), is_refused(layer, 257)) == (False, True)


@pytest.mark.parametrize("is_tuned", [True, False])
def test_transformers_temperature_tuning_is_refused(is_tuned):
    config = transformers.Llama4TextConfig(
        **models.SIZES | LLAMA_4, attn_temperature_tuning=is_tuned
    )
    layer = transformers.models.llama4.modeling_llama4.Llama4TextAttention(config, 1)
    assert is_refused(layer, 1024) == is_tuned


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dynamic")
    return make_model(directory, max_position_embeddings=256, rope_parameters=DYNAMIC)


@pytest.mark.full
def test_dynamic_rope_is_refused_without_the_patches_too(dynamic, store):
    with (
        pytest.raises(UnsupportedError, match="dynamic RoPE at a length of 1024"),
        running_llm(dynamic, store, model_impl="transformers"),
    ):
        pass


@pytest.mark.full
def test_dynamic_rope_is_refused_with_a_length_that_works(dynamic, store, patched):
    with (
        mock.patch("safetensors.safe_open", side_effect=AssertionError("it read the weights")),
        pytest.raises(UnsupportedError, match="Pass --max-model-len 256 or less"),
        running_llm(dynamic, store, model_impl="transformers"),
    ):
        pass
    for tokens, blocks in ((250, 0), (200, 12)):
        with running_llm(dynamic, store, model_impl="transformers", max_model_len=256) as engine:
            assert engine.correct_hits(prompt(250)[:tokens]) == blocks
    # The first release let a longer server save blocks under the same fields. Only this field keeps
    # those blocks apart.
    (manifest,) = store.glob("*/*/manifest.json")
    assert json.loads(manifest.read_text())["fields"]["ranks"][0]["rescales_positions"] is False


@pytest.mark.full
def test_llama_4s_temperature_tuning_splits_the_cache_across_processes(tmp_path, store):
    with mock.patch.dict(models.KINDS, llama4=("llama4_text", LLAMA_4)):
        model = make_model(tmp_path / "llama4", "llama4")

    def hit(length, *flags):
        flags += ("--max-model-len", length, "--block-size", 16)
        flags += ("--distributed-executor-backend", "mp", "--kv-cache-memory-bytes", 96 << 20)
        config = connector({"storage_backends": str(store), "lookup_timeout_ms": 30_000})
        with Server(model, config, *flags, directory=tmp_path) as server:
            return server.ask(prompt(200), 3)[2]

    tuned = ("--override-generation-config", '{"attn_temperature_tuning": true}')
    assert [hit(40960), hit(32768), hit(32768, *tuned)] == [0, 0, 192]


def id_of(template, ranks, **changes):
    changes = {f"model_config.{name}": value for name, value in changes.items()}
    ranks = [rank | {"attention_backends": ["any"]} for rank in ranks]
    return namespace_id(template.configure(connector({}), changes), 16, ranks)


def test_what_a_model_from_outside_vllm_derives_is_keyed(template):
    def rank(**derivations):
        config = template.configure(connector({}), {}).model_config
        config.hf_config = type(config.hf_config).from_dict(config.hf_config.to_dict())
        config.hf_config.update(derivations)
        return derived.in_worker(torch.nn.Module(), config)

    ids = [id_of(template, [rank(**each)]) for each in ({}, {"scale": 1}, {"scale": 2})]
    assert len(set(ids)) == 3
    assert ids[0] == id_of(template, [{}])


def test_long_rope_that_vllm_fitted_to_a_short_length_is_kept_apart(template):
    def long_rope(length, original):
        config = transformers.Qwen3Config(**models.SIZES, rope_parameters=dict(LONG_ROPE))
        settings = {
            "hf_config": config,
            "max_model_len": length,
            "original_max_model_len": original,
        }
        return id_of(template, [], **settings)

    assert long_rope(128, -1) != long_rope(128, 128)
    assert long_rope(512, -1) == long_rope(512, 512)
