"""What sparse attention stores and refuses, on the real scheduler."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata
from vllm.v1.attention.backends.triton_attn_diffkv import TritonAttentionDiffKVBackend

from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from ucm_adapt.errors import ConfigError, UnsupportedError
from ucm_adapt.sparse.esa import ESA
from ucm_adapt.vllm.connector import UCMConnector
from ucm_adapt.vllm.sparse import events, memory

SPARSE = {"ucm_sparse_config": {"ESA": {}}}


def attention_layers(template):
    layers = template.core.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if isinstance(layer, Attention)]


@pytest.mark.parametrize(("settings", "stored"), [({}, 4), (SPARSE, 2)], ids=["dense", "sparse"])
@pytest.mark.parametrize("kind", ["dense", pytest.param("mixed", marks=pytest.mark.full)])
def test_only_a_prompts_blocks_are_stored(patched, start, template, settings, stored):
    alignment = template.block_size
    first = start(**settings).answer(prompt(2 * alignment + 5), 2 * alignment)
    assert start().answer(first.tokens).cached_tokens == stored * alignment


def test_output_that_is_prefilled_after_a_preemption_enters_neither_cache(patched, start):
    engine = start(prefix_caching=True, **SPARSE)
    job = engine.add(prompt(2 * BLOCK + 5), 3 * BLOCK)
    engine.run_until(lambda: len(job.tokens) > 4 * BLOCK + 2)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert job.request.num_preemptions == 1
    assert engine.answer(job.tokens).cached_tokens == 2 * BLOCK


def test_a_request_with_streaming_input_never_decodes_sparsely(patched, start):
    engine = start(**SPARSE)
    streaming, plain = engine.add(prompt(70), 9, resumable=True), engine.add(prompt(70), 9)
    decoding, execute = set(), engine._execute

    def watch(step):
        requests = step.kv_connector_metadata.sparse_requests
        decoding.update(id for id, request in requests.items() if request.decodes)
        return execute(step)

    engine._execute = watch
    engine.run_until(lambda: min(len(streaming.tokens), len(plain.tokens)) > 73)
    assert decoding == {plain.request.request_id}


def test_a_prompts_last_token_is_no_decode_even_alone(patched, start):
    engine = start(chunk=4 * BLOCK, **SPARSE)
    job, scheduled, execute = engine.add(prompt(4 * BLOCK + 1), 3), [], engine._execute

    def watch(step):
        scheduled.extend(each[:2] for each in step.kv_connector_metadata.sparse_requests.values())
        return execute(step)

    engine._execute = watch
    engine.drain()
    assert scheduled == [(64, False), (65, False), (66, True), (67, True)] and len(job.tokens) == 68


def test_attention_is_wrapped_only_while_it_is_on(patched, start, template):
    def wrapped():
        return {"forward" in vars(layer.impl) for layer in attention_layers(template)}

    start()
    assert wrapped() == {False}
    engine = start(**SPARSE)
    assert wrapped() == {True}
    engine.close()
    assert wrapped() == {False}


def test_it_asks_for_piecewise_graphs_and_refuses_full_ones(patched, start, store, template):
    assert UCMConnector.requires_piecewise_for_cudagraph({"storage_backends": str(store), **SPARSE})
    modes = type(template.core.vllm_config.compilation_config.cudagraph_mode)
    with pytest.raises(UnsupportedError, match="full CUDA graphs"):
        start(changes={"compilation_config.cudagraph_mode": modes.FULL_AND_PIECEWISE}, **SPARSE)


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("speculative_config", SimpleNamespace(method="ngram"), "speculative decoding"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.enable_dbo", True, "--enable-dbo"),
        ("cache_config.kv_sharing_fast_prefill", True, "--kv-sharing-fast-prefill"),
    ],
)
def test_a_feature_that_cannot_work_is_refused_by_name(patched, start, setting, value, named):
    with pytest.raises(UnsupportedError, match=f"sparse attention cannot run with .*{named}"):
        start(changes={setting: value}, **SPARSE)


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("is_mm_prefix_lm", True, "images attend both ways"),
        ("rswa_window", 128, "R-SWA"),
        ("use_mla", True, "MLA"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(
    patched, start, template, monkeypatch, name, value, named
):
    model = template.core.vllm_config.model_config
    monkeypatch.setattr(type(model), name, property(lambda _: value))
    with pytest.raises(UnsupportedError, match=f"sparse attention cannot run with .*{named}"):
        start(**SPARSE)


@pytest.mark.parametrize("settings", [SPARSE, {}], ids=["sparse", "dense"])
def test_cascade_attention_is_refused_where_a_release_has_it(patched, start, settings):
    changes = {"model_config.disable_cascade_attn": False}
    if "use_cascade" in TritonAttentionMetadata.__dataclass_fields__:
        with pytest.raises(UnsupportedError, match="cascade attention"):
            start(changes=changes, **settings)
    else:
        assert start(**settings).answer(prompt(5)).computed_tokens == 5


def test_a_layer_that_cannot_be_narrowed_is_refused_by_name(patched, start, template, monkeypatch):
    layer = attention_layers(template)[-1]
    monkeypatch.setattr(layer.impl, "alibi_slopes", torch.ones(4))
    with pytest.raises(UnsupportedError, match="ALiBi"):
        start(**SPARSE)
    monkeypatch.setattr(layer, "attn_backend", TritonAttentionDiffKVBackend)
    with pytest.raises(UnsupportedError, match="backend TritonAttentionDiffKVBackend"):
        start(**SPARSE)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["window only"])
def test_a_model_with_nothing_to_narrow_is_refused(patched, start):
    with pytest.raises(UnsupportedError, match="no full-attention layer"):
        start(**SPARSE)


def test_a_multi_connector_is_refused(patched, start, store, two_children):
    two_children["kv_connector_extra_config"]["connectors"][0] = ucm(store, **SPARSE)
    with pytest.raises(UnsupportedError, match="cannot run with MultiConnector"):
        start(kv_transfer=two_children)
    # A real engine would shut this worker down, but the harness has no reference to it after a
    # failed start.
    (worker,) = events._workers
    worker.close()


def test_it_needs_the_patches(start):
    with pytest.raises(UnsupportedError, match="ucm_sparse_config needs ENABLE_UCM_PATCH=1"):
        start(**SPARSE)


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        ("ENABLE_SPARSE", "0", "ENABLE_SPARSE is off, but ucm_sparse_config is set"),
        ("VLLM_BATCH_INVARIANT", "1", "cannot run with VLLM_BATCH_INVARIANT"),
    ],
)
def test_a_variable_that_conflicts_is_refused(patched, start, monkeypatch, variable, value, named):
    monkeypatch.setenv(variable, value)
    with pytest.raises((ConfigError, UnsupportedError), match=named):
        start(**SPARSE)


def test_summaries_that_do_not_fit_name_their_size(patched, start, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "new_zeros", out_of_memory)
    monkeypatch.setattr(ESA, "summarise", lambda _, keys: (keys.flatten(1).repeat(1, 2),))
    with pytest.raises(ConfigError, match=r"summaries need 12 MiB .* --gpu-memory-utilization"):
        start(**SPARSE)


def test_the_start_names_the_utilisation_that_leaves_room(patched, start, monkeypatch):
    def launch(share, blocks=None):
        sizes = {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": blocks}
        sizes["gpu_memory_utilization"] = share
        start(changes={f"cache_config.{k}": v for k, v in sizes.items()}, **SPARSE).close()

    monkeypatch.setattr(ESA, "summarise", lambda _, keys: (keys.flatten(1).repeat(1, 2),))
    monkeypatch.setattr(memory, "device_bytes", lambda _: 110 * 2**20)
    with pytest.raises(ConfigError, match=r"need 12 MiB .*-utilization to 0.88 or less"):
        launch(0.89)
    launch(0.88)
    launch(0.89, blocks=200)
