"""The table of vLLM's settings is complete, and a launch treats each setting as the table says."""

import copy
import dataclasses
import json
import re
import shutil

import pytest
import torch
import vllm.config
from vllm.engine.arg_utils import get_kwargs
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.registry import ModelRegistry
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.cpu_engines.adapters import make_adapter
from tests.cpu_engines.models import prompt
from tests.cpu_engines.server import connector
from tests.engines.support.harness import BLOCK
from tests.engines.support.inputs import answer_with, with_media_item
from tests.engines.support.llm import running_llm
from tests.engines.support.namespaces import namespace_id
from ucm_adapt.compat.matrix import flag
from ucm_adapt.compat.settings.table import Entry, Treatment, table_of
from ucm_adapt.errors import UcmError, UnsupportedError
from ucm_adapt.vllm.namespace.fields import image_settings
from ucm_adapt.vllm.startup import engine_settings, other_connectors, support
from ucm_adapt.vllm.worker import lora

TABLE = table_of("vllm")
PROMPT = prompt(4 * BLOCK + 5)
FIELDS = {
    f"{group}.{field.name}"
    for group in TABLE.groups
    for field in dataclasses.fields(getattr(vllm.config, group))
}
PATHS = {"ModelConfig": "model_config", "CacheConfig": "cache_config"}
PATHS |= {"AttentionConfig": "attention_config"}


def classed(treatment, by):
    """Returns the table's entries for the installed release that have this treatment."""
    return [
        entry
        for entry, rule in TABLE.rules.items()
        if (rule.treatment, rule.by) == (treatment, by) and entry.setting in FIELDS
    ]


def change(setting, value):
    group, _, name = setting.partition(".")
    return {f"{PATHS[group]}.{name}": value}


def manifests(store):
    return [json.loads(path.read_text())["fields"] for path in store.glob("*/*/manifest.json")]


def test_every_setting_and_value_of_the_installed_release_is_classed():
    assert not FIELDS - {entry.setting for entry in TABLE.rules}
    values = {
        Entry(f"{group}.{name}", str(value))
        for group in TABLE.groups
        for name, option in get_kwargs(getattr(vllm.config, group)).items()
        for value in option.get("choices", ())
        if str(value) != "None" and Entry(f"{group}.{name}") not in TABLE.rules
    }
    assert Entry("CacheConfig.mamba_ssm_cache_dtype", "float16") in values
    assert not values - TABLE.rules.keys()


def test_a_launch_reads_every_group_of_the_table(template):
    assert set(engine_settings.records(template.core.vllm_config)) == set(TABLE.groups)


def test_harmless_settings_leave_the_namespace_as_it_was(start, store):
    start().answer(PROMPT)
    changes = {
        "model_config.max_logprobs": 3,
        "model_config.logprobs_mode": "raw_logits",
        "attention_config.flash_attn_version": 2,
        # These two are keyed, but cannot matter with one backend and no remote code.
        "attention_config.backend_per_kind": {"full_attention": AttentionBackendEnum.CUSTOM},
        "model_config.code_revision": "v2",
    }
    assert start(changes=changes).answer(PROMPT).cached_tokens == 4 * BLOCK
    (fields,) = manifests(store)
    assert "settings" not in fields


@pytest.mark.parametrize("entry", classed(Treatment.REFUSED, by=None), ids=str)
def test_what_the_table_refuses_stops_the_start_by_name(template, entry):
    config = configured(template, change(entry.setting, entry.value or True))
    typed = f"{TABLE.flag(entry.setting)} {entry.value or ''}".strip()
    with pytest.raises(UnsupportedError, match=f"{typed}: "):
        support.require_supported_launch(config)


def test_8_bit_states_are_refused_by_name(start):
    with pytest.raises(UnsupportedError, match="--mamba-ssm-cache-dtype int8"):
        start(changes={"cache_config.mamba_ssm_cache_dtype": "int8"})


REFUSED_BY_SUPPORT = {
    "CacheConfig.use_replayssm": (True, "--use-replayssm"),
    "CacheConfig.calculate_kv_scales": (True, "--calculate-kv-scales"),
    "AttentionConfig.use_non_causal": (True, "use_non_causal"),
    "ModelConfig.runner": ("pooling", "--runner pooling"),
    "ModelConfig.disable_cascade_attn": (False, "cascade attention"),
    "CacheConfig.mamba_cache_mode": ("all", "--mamba-cache-mode align"),
    "CacheConfig.kv_offloading_size": (0.1, "--kv-offloading-size"),
}
IN_EFFECT = classed(Treatment.REFUSED, by="support")
if not flag("vllm", "has_disable_cascade_attn"):  # One release has the option, and ignores it.
    IN_EFFECT = [each for each in IN_EFFECT if each.setting != "ModelConfig.disable_cascade_attn"]


@pytest.mark.parametrize("entry", IN_EFFECT, ids=str)
@pytest.mark.usefixtures("patched")
def test_what_other_code_is_said_to_refuse_is_refused(template, template_of, entry):
    value, named = REFUSED_BY_SUPPORT[entry.setting]
    changes = change(entry.setting, entry.value or value)
    if entry.setting == "ModelConfig.runner":
        changes["model_config.runner_type"] = value  # vLLM derives this field from `runner`.
    plan = template.scheduler_kv_config
    if entry.setting == "CacheConfig.mamba_cache_mode":
        plan = template_of("short convolution").scheduler_kv_config
    config = configured(template, changes)
    with pytest.raises(UcmError, match=named):
        other_connectors.require_no_replacement(config)
        support.require_supported_launch(config, plan)


def configured(template, changes):
    return template.configure({"kv_connector": "UCMConnector", "kv_role": "kv_both"}, changes)


def namespace(template, changes=(), backends=("A",)):
    ranks = [{"attention_backends": list(backends)}]
    return namespace_id(configured(template, dict(changes)), BLOCK, ranks)


def test_backends_that_trade_layers_do_not_share(template):
    one, other = AttentionBackendEnum.FLASH_ATTN, AttentionBackendEnum.TRITON_ATTN
    ids = {
        namespace(template, {"attention_config.backend_per_kind": kinds}, backends="AB")
        for kinds in (
            {"full_attention": one, "sliding_window": other},
            {"full_attention": other, "sliding_window": one},
        )
    }
    assert len(ids) == 2


@pytest.mark.parametrize(("rank", "namespaces"), [({}, 1), ({"indexer": {}}, 2)])
def test_an_indexers_type_splits_the_namespace_only_of_a_model_with_one(template, rank, namespaces):
    ranks = [{"attention_backends": ["A"], **rank}]
    configs = (
        configured(template, {"attention_config.indexer_kv_dtype": each})
        for each in ("mxfp4", "nvfp4")
    )
    assert len({namespace_id(config, BLOCK, ranks) for config in configs}) == namespaces


def test_another_revision_of_remote_code_does_not_share(template):
    remote = {"model_config.trust_remote_code": True}
    remote["model_config.multimodal_config"] = vllm.config.MultiModalConfig()
    ids = {namespace(template, remote | {"model_config.code_revision": r}) for r in (None, *"ab")}
    assert len(ids) == 3


# That one acts only beside a DFlash draft, with which models/test_drafts.py tests it.
@pytest.mark.parametrize("name", sorted({*TABLE.variables} - {"VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"}))
def test_a_keyed_variable_splits_the_namespace_only_when_it_is_on(template, monkeypatch, name):
    config = template.configure(connector({}), {"model_config.quantization": "awq"})
    # With this backend and an indexer, every keyed variable has an effect.
    ranks = [{"attention_backends": ["ROCM_AITER_FA"], "indexer": {}}]
    for value, is_on in (("0", False), (TABLE.variables[name], False), ("1", True)):
        monkeypatch.setenv(name, value)
        assert (name in engine_settings.namespace_fields(config, ranks)["settings"]) == is_on


@pytest.mark.usefixtures("patched")
def test_an_image_misses_on_a_server_whose_encoder_has_other_scales(start, tmp_path):
    def hit_blocks(scales=None, name="scales.json"):
        flags = {}
        if scales is not None:
            (tmp_path / name).write_text(json.dumps({"layer": dict.fromkeys("qkv", scales)}))
            flags = {"mm_encoder_attn_dtype": "fp8"}
            flags["mm_encoder_fp8_scale_path"] = str(tmp_path / name)
        changes = {"model_config.multimodal_config": vllm.config.MultiModalConfig(**flags)}
        image = with_media_item("image", "a" * 64, 2 * BLOCK)
        return answer_with(start(changes=changes), **image).cached_tokens // BLOCK

    assert [hit_blocks(), hit_blocks(1.0), hit_blocks(1.0, "copy.json"), hit_blocks(9.0)] == [
        0,
        2,
        4,
        2,
    ]


def with_a_new_setting(template, **moved):
    """Imitates a release that adds the setting `state_key` to `CacheConfig`."""
    old = template.core.vllm_config.cache_config
    field = ("state_key", str, dataclasses.field(default="plain"))
    new = copy.copy(old)
    new.__class__ = dataclasses.make_dataclass("CacheConfig", [field], bases=(type(old),))
    vars(new).update({"state_key": "plain"} | moved)
    return {"cache_config": new}


def test_an_unclassed_setting_shares_only_with_an_equal_value_and_is_named(template, caplog):
    usual = namespace(template)
    assert namespace(template, with_a_new_setting(template)) == usual
    assert not caplog.records
    moved = [namespace(template, with_a_new_setting(template, state_key=key)) for key in "aab"]
    assert moved[0] == moved[1] and len({usual, *moved}) == 3
    assert "does not know the engine's setting CacheConfig.state_key," in caplog.text


def test_an_unclassed_value_misses_or_is_refused_as_its_setting_can_be(start, caplog):
    start().answer(PROMPT)
    assert (
        start(changes={"attention_config.flash_attn_version": 9}).answer(PROMPT).cached_tokens == 0
    )
    assert "AttentionConfig.flash_attn_version=9" in caplog.text
    with pytest.raises(UnsupportedError, match="--mamba-ssm-cache-dtype int2"):
        start(changes={"cache_config.mamba_ssm_cache_dtype": "int2"})


class Louder(Qwen3ForCausalLM):
    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        embedded = 3 * self.embed_input_ids(input_ids)
        return super().forward(None, positions, intermediate_tensors, embedded)


def answer_and_hits(model, store, **flags):
    with running_llm(model, store, **flags) as engine:
        return engine.ask(PROMPT)


@pytest.mark.full
def test_another_class_for_the_model_misses(model_of, store, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    usual, _ = answer_and_hits(model_of("dense"), store)
    overrides = {"Qwen3ForCausalLM": f"{__name__}:Louder"}
    # Within a process, vLLM remembers the class that it found for a path.
    moved = shutil.copytree(model_of("dense"), tmp_path / "moved")
    cold, hits = answer_and_hits(moved, store, model_class_overrides=overrides)
    assert hits == 0 and not cold.matches(usual)
    warm, hits = answer_and_hits(moved, store, model_class_overrides=overrides)
    assert hits == 4 and warm.matches(cold)


@pytest.mark.full
def test_made_up_routing_leaves_nothing_for_a_real_server(model_of, store, monkeypatch):
    with monkeypatch.context() as simulating:
        simulating.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
        answer_and_hits(model_of("experts"), store)
    with running_llm(model_of("experts"), store) as engine:
        assert engine.correct_hits(PROMPT) == 0


# Each row is a real launch and the namespace field that it has to change.
# namespace/test_isolation.py has more.
LAUNCHES = [
    ("ModelConfig.dtype", "dense", {"dtype": "bfloat16"}, "dtype"),
    ("CacheConfig.block_size", "dense", {"block_size": 32}, "block_tokens"),
    ("ModelConfig.hf_overrides", "dense", {"hf_overrides": {"rms_norm_eps": 1.0}}, "model_config"),
    (
        "ModelConfig.disable_sliding_window",
        "window only",
        {"disable_sliding_window": True, "max_model_len": 64},
        "model_config",
    ),
    ("ModelConfig.model_impl", "dense", {"model_impl": "transformers"}, "settings"),
    ("LoRAConfig.target_modules", "dense", {"lora_target_modules": ["o_proj"]}, "weights"),
    (
        "LoRAConfig.enable_embedding_modules",
        "dense",
        {"enable_lora_embedding_modules": True},
        "weights",
    ),
    ("CacheConfig.mamba_cache_dtype", "mamba2", {"mamba_cache_dtype": "float16"}, "kv_layout"),
    (
        "CacheConfig.mamba_ssm_cache_dtype",
        "mamba2",
        {"mamba_ssm_cache_dtype": "float16"},
        "kv_layout",
    ),
]


@pytest.mark.full
@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("row", [row for row in LAUNCHES if row[0] in FIELDS], ids=lambda r: r[0])
def test_what_is_said_to_be_keyed_changes_its_field(model_of, store, row):
    setting, kind, flags, field = row
    treatments = {rule.treatment for e, rule in TABLE.rules.items() if e.setting == setting}
    assert Treatment.KEYED in treatments
    for each in ({}, flags):
        with running_llm(model_of(kind), store, enable_lora=setting.startswith("LoRA"), **each):
            pass
    one, other = (fields | fields["ranks"][0] for fields in manifests(store))
    assert one.get(field) != other.get(field)


@pytest.mark.parametrize("entry", classed(Treatment.KEYED, by="image"), ids=str)
def test_what_is_said_to_be_in_the_image_key_is(template, entry):
    def key(**flags):
        media = vllm.config.MultiModalConfig(**flags)
        return image_settings(configured(template, {"model_config.multimodal_config": media}))

    assert key(**{entry.setting.partition(".")[2]: {"image": {"size": 1}}}) != key()


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_what_is_said_to_be_in_an_adapters_key_is(model_of, store, tmp_path):
    request = LoRARequest("a", 1, str(make_adapter(tmp_path / "a", model_of("dense"), seed=1)))
    moved = {
        "target_modules": ["o_proj"],
        "lora_dtype": torch.float16,
        "enable_tower_connector_lora": True,
    }
    settings = {re.sub(r"\w+\.", "", e.setting) for e in classed(Treatment.KEYED, by="adapter")}
    assert settings == moved.keys()
    with running_llm(model_of("dense"), store, enable_lora=True) as engine:
        manager = engine.core.model_executor.driver_worker.model_runner.lora_manager
        usual, digests = manager.lora_config, {lora.current_digest(manager, request)}
        for name, value in moved.items():
            manager.lora_config = copy.copy(usual)
            object.__setattr__(manager.lora_config, name, value)
            digests.add(lora.current_digest(manager, request))
    for of_a_format in (slice(0, 32), slice(32, 64)):
        assert len({each[of_a_format] for each in digests} - {b""}) == 1 + len(moved)


def test_a_setting_that_cannot_act_on_this_model_keeps_its_id(template, monkeypatch):
    def keyed(backend="TRITON_ATTN", architecture="Qwen3ForCausalLM", **changes):
        changes = {f"model_config.{name}": value for name, value in changes.items()}
        config = template.configure(connector({}), changes)
        monkeypatch.setattr(type(config.model_config), "architectures", [architecture])
        fields = engine_settings.namespace_fields(config, [{"attention_backends": [backend]}])
        return list(fields.get("settings", ()))

    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    monkeypatch.setenv("VLLM_MARLIN_INPUT_DTYPE", "int8")
    assert keyed() == keyed(architecture="OnlyInTransformers", model_impl="transformers") == []
    assert keyed(model_impl="transformers") == ["ModelConfig.model_impl"]
    assert keyed(backend="ROCM_AITER_FA") == ["VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"]
    assert keyed(quantization="awq") == ["VLLM_MARLIN_INPUT_DTYPE"]
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_MOE_SITUV2", "a16w4")
    assert "VLLM_ROCM_USE_AITER_MOE_SITUV2" in keyed(quantization="mxfp4") and keyed() == []
