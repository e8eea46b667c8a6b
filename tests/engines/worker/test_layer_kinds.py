"""A layer is known by what vLLM declares of it, so a new model needs no change in ucm-adapt."""

import copy
import dataclasses

import pytest
from vllm.model_executor.layers.attention import Attention
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests.engines.support.harness import BLOCK
from tests.engines.support.inputs import PROMPT
from tests.engines.support.restarts import check_restart
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.vllm.layers import specs
from ucm_adapt.vllm.layers.record import Kind
from ucm_adapt.vllm.worker.hooks import has_hook


@pytest.fixture
def declare(template, monkeypatch):
    """Makes the workers' layers declare the spec that `change` makes of their real one."""

    def declare(change):
        config = copy.deepcopy(template.worker_kv_config)
        (group,) = config.kv_cache_groups
        if hasattr(group, "kv_cache_specs"):
            group.kv_cache_specs = {name: change(s) for name, s in group.kv_cache_specs.items()}
        else:
            group.kv_cache_spec = change(group.kv_cache_spec)
        monkeypatch.setattr(template, "worker_kv_config", config)

    return declare


def as_class(kind, spec):
    return kind(**{f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init})


def as_new_subclass(spec, module, fields=()):
    kind = dataclasses.make_dataclass("NewSpec", fields, bases=(type(spec),), frozen=True)
    kind.__module__ = module
    return as_class(kind, spec)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("kind", "kinds", "is_replicated"),
    [
        ("dense", {Kind.FULL_ATTENTION}, False),
        pytest.param("mla", {Kind.FULL_ATTENTION}, True, marks=pytest.mark.full),
        ("sliding window", {Kind.FULL_ATTENTION, Kind.SLIDING_WINDOW}, False),
        ("gated delta", {Kind.FULL_ATTENTION, Kind.RECURRENT}, False),
    ],
)
def test_the_record_foretells_the_bytes_that_are_stored(start, template, kinds, is_replicated):
    groups = specs.layers_by_group(template.worker_kv_config)
    layers = [layer for group in groups for layer in group.values()]
    assert {layer.kind for layer in layers} == kinds
    assert {(layer.is_replicated, layer.is_indexer) for layer in layers} == {(is_replicated, False)}
    for index, shard in start().ranks[0].transfers._shards.by_group.items():
        foretold = [groups[index][name].stored_bytes for name in shard.layers]
        assert list(shard.memory.part_sizes) == foretold


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_a_new_model_of_known_kinds_hits_whatever_its_layers_are_called(model, store, monkeypatch):
    """Its layers alternate two kinds that no model mixes, under a name that suggests a third."""
    from vllm.model_executor.layers.attention import ChunkedLocalAttention
    from vllm.model_executor.models import qwen3

    def new_attention(heads, size, scale, *, num_kv_heads, cache_config, prefix, **_):
        options = {"num_kv_heads": num_kv_heads, "cache_config": cache_config}
        options["prefix"] = f"{prefix}.index_cache"
        if ".0." in prefix:
            return ChunkedLocalAttention(heads, size, scale, 4 * BLOCK, **options)
        window = 2 * BLOCK if ".1." in prefix else None
        return Attention(heads, size, scale, per_layer_sliding_window=window, **options)

    monkeypatch.setattr(qwen3, "Attention", new_attention)
    assert check_restart(model, store) == ["model.layers.N.self_attn.attn.index_cache"]


def test_a_models_own_spec_that_adds_no_field_is_of_its_bases_kind(start, declare):
    declare(lambda spec: as_new_subclass(spec, "vllm.models.new_model"))
    assert [start().answer(PROMPT).cached_tokens for _ in range(2)] == [0, 4 * BLOCK]


@pytest.mark.parametrize(
    ("module", "fields"),
    [
        ("vllm.v1.kv_cache_interface", []),
        ("vllm.models.new_model", [("sink_blocks", int, 1)]),
        ("some_plugin", []),
    ],
)
def test_an_unknown_spec_is_refused_by_name(start, declare, module, fields):
    declare(lambda spec: as_new_subclass(spec, module, fields))
    with pytest.raises(UnsupportedError, match=r"NewSpec layers \(model.layers.0.self_attn.attn\)"):
        start()


def test_a_cache_of_hidden_states_is_refused_by_name(start, declare):
    declare(lambda spec: as_class(kv_cache_interface.HiddenStateCacheSpec, spec))
    with pytest.raises(UnsupportedError, match="HiddenStateCacheSpec layers"):
        start()


def test_an_unknown_manager_is_refused_by_name(start, monkeypatch):
    new_manager = type("NewManager", (managers.FullAttentionManager,), {})
    build = managers.FullAttentionManager.__init__

    def build_as_new(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.__class__ = new_manager

    monkeypatch.setattr(managers.FullAttentionManager, "__init__", build_as_new)
    with pytest.raises(UnsupportedError, match=r"a cache group under NewManager \(group 0\)"):
        start()


@pytest.mark.parametrize(("overridden", "waits"), [("extra_repr", True), ("forward", False)])
def test_a_subclass_has_the_hook_unless_it_overrides_the_way_there(overridden, waits):
    subclass = type("NewAttention", (Attention,), {overridden: lambda self: None})
    assert has_hook(object.__new__(subclass)) is waits
