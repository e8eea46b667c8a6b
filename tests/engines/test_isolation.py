"""KV that could differ is never shared, and what cannot be cached correctly is refused."""

import copy
import json
import re

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.block_files import block_files
from tests.engines.harness import BLOCK
from tests.engines.oracle import prompt
from ucm_adapt.errors import CompatibilityError, ConfigError, UnsupportedError
from ucm_adapt.store import mounts

PROMPT = prompt(4 * BLOCK + 5)


def test_each_salt_hits_only_its_own_blocks(start):
    for given in (0, 4 * BLOCK):
        for salt in (None, "a", "b"):
            assert start().answer(PROMPT, cache_salt=salt).given == given


def with_adapter(number):
    return {"lora_request": LoRARequest("same name", 1, "/same/path")}


def with_image(number):
    position = PlaceholderRange(offset=3, length=4)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", f"image {number}", position)]}


def with_embeddings(number):
    return {"prompt_embeds": torch.full((len(PROMPT), 64), float(number))}


@pytest.mark.parametrize("fields", [with_adapter, with_image, with_embeddings])
def test_an_input_outside_the_key_bypasses_the_cache(start, store, caplog, fields):
    for number in (1, 2):
        engine = start()
        job = engine.add(PROMPT, identity=number, **fields(number))
        job.request.mm_features = []  # the tiny model has no encoder to run
        engine.drain()
        assert job.given == 0
        assert len(block_files(store)) == (0 if number == 1 else 4)
        start().answer(PROMPT)
    assert sum("bypasses the cache" in message for message in caplog.messages) == 2


def with_other_rope(template):
    config = copy.deepcopy(template.core.vllm_config.model_config.hf_config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 123.0}
    return {"changes": {"model_config.hf_config": config}}


def with_other_order(template):
    def tensors():
        made = template.empty_tensors()
        return {name: t.transpose(2, 3).contiguous().transpose(2, 3) for name, t in made.items()}

    return {"tensors": tensors}


@pytest.mark.parametrize(
    ("options", "field"),
    [
        (lambda _: {"cache_namespace": "blue"}, "cache_namespace"),
        (lambda _: {"ranks": 2}, "ranks"),
        (lambda _: {"changes": {"model_config.dtype": torch.bfloat16}}, "dtype"),
        (lambda _: {"changes": {"model_config.quantization": "fp8"}}, "quantization"),
        (with_other_rope, "model_config"),
        (with_other_order, "ranks"),
    ],
)
def test_another_configuration_misses_and_its_manifest_says_why(
    start, store, template, options, field
):
    start().answer(PROMPT)
    assert start(**options(template)).answer(PROMPT).given == 0
    one, other = (json.loads(p.read_text())["fields"] for p in store.glob("*/*/manifest.json"))
    assert [name for name in one if one[name] != other[name]] == [field]


def test_another_kv_dtype_misses(start, template):
    start().answer(PROMPT)
    # The same bytes, read as another type.
    engine = start(
        tensors=lambda: {n: t.view(torch.int32) for n, t in template.empty_tensors().items()}
    )
    job = engine.add(PROMPT)
    engine.await_lookups()
    assert engine.scheduler.connector.get_num_new_matched_tokens(job.request, 0) == (0, False)


def test_a_change_to_any_one_parameter_misses(start, template):
    start().answer(PROMPT)
    for parameter in template.worker.get_model().parameters():
        original = parameter.data
        parameter.data = original * 1.001
        try:
            assert start().answer(PROMPT).given == 0
        finally:
            parameter.data = original
    assert start().answer(PROMPT).given == 4 * BLOCK


def test_what_does_not_shape_kv_does_not_split_the_cache(start):
    start().answer(PROMPT)
    changes = {"model_config.model": "/elsewhere", "model_config.max_model_len": 512}
    assert start(changes=changes, blocks=50, io_direct=True).answer(PROMPT).given == 4 * BLOCK


def test_weights_that_a_kernel_has_taken_away_are_refused(start, template):
    weight = next(p for n, p in template.worker.get_model().named_parameters() if "proj" in n)
    original, weight.data = weight.data, torch.empty(0)
    try:
        with pytest.raises(UnsupportedError, match=r"cannot fingerprint the weights of .*proj"):
            start()
    finally:
        weight.data = original


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("speculative_config", object(), "--speculative-config"),
        ("weight_transfer_config", object(), "--weight-transfer-config"),
        ("model_config.enable_sleep_mode", True, "--enable-sleep-mode"),
        ("model_config.runner_type", "pooling", "pooling"),
        ("parallel_config.pipeline_parallel_size", 2, "--pipeline-parallel-size"),
        ("parallel_config.decode_context_parallel_size", 2, "--decode-context-parallel-size"),
        ("parallel_config.prefill_context_parallel_size", 2, "--prefill-context-parallel-size"),
        ("parallel_config.distributed_executor_backend", "external_launcher", "external_launcher"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(start, setting, value, named):
    with pytest.raises(UnsupportedError, match=named):
        start(changes={setting: value})


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.unflatten(3, (2, -1)).movedim(3, 0),  # K and V apart
        lambda t: t.transpose(1, 2),  # heads and tokens swapped
        lambda t: t[:-1],
        lambda t: t[..., :-1],
        lambda t: t[:1].expand(t.shape),
    ],
)
def test_an_unknown_layout_is_refused_with_its_shape_and_strides(start, template, change):
    tensors = {name: change(tensor) for name, tensor in template.empty_tensors().items()}
    first = next(iter(tensors.values()))
    with pytest.raises(
        UnsupportedError, match=re.escape(f"shape {tuple(first.shape)}, strides {first.stride()}")
    ):
        start(tensors=lambda: tensors)


def test_kv_on_another_kind_of_device_is_refused(start, template):
    with pytest.raises(UnsupportedError, match="on meta"):
        start(tensors=lambda: {n: t.to("meta") for n, t in template.tensors.items()})


def test_a_directory_that_workers_do_not_share_is_refused(start, store, monkeypatch):
    leave_marks = mounts.leave_marks

    def on_another_disk(config):
        marks = leave_marks(config)
        (store / mounts.TOP / marks[str(store)]).unlink()
        return marks

    monkeypatch.setattr(mounts, "leave_marks", on_another_disk)
    with pytest.raises(ConfigError, match="cannot see what worker 0 wrote"):
        start()


def test_a_start_leaves_only_a_manifest(start, store):
    start(ranks=2)
    assert [path.name for path in store.rglob("*") if path.is_file()] == ["manifest.json"]


def test_a_plugin_list_that_leaves_us_out_stops_the_start(start, monkeypatch):
    monkeypatch.setenv("ENABLE_UCM_PATCH", "1")
    with pytest.raises(CompatibilityError, match="VLLM_PLUGINS"):
        start()


def test_a_setting_without_effect_is_warned_about_once(start, caplog):
    start(ranks=2, enable_metrics=True)
    assert sum("enable_metrics has no effect" in message for message in caplog.messages) == 1
