"""KV that could differ is never shared, and what cannot be cached correctly is refused."""

import copy
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.lora.request import LoRARequest

from tests.block_files import block_files
from tests.engines.support.harness import BLOCK
from tests.engines.support.inputs import PROMPT, answer_with, with_media_item
from ucm_adapt.cli import main
from ucm_adapt.errors import CompatibilityError, ConfigError, UnsupportedError
from ucm_adapt.store import markers, mounts


def test_each_salt_hits_only_its_own_blocks(start):
    for cached_tokens in (0, 4 * BLOCK):
        for salt in (None, "a", "b"):
            assert start().answer(PROMPT, cache_salt=salt).cached_tokens == cached_tokens


def with_adapter(number):
    return {"lora_request": LoRARequest("same name", 1, "/same/path")}


def with_embeddings(number):
    return {"prompt_embeds": torch.full((len(PROMPT), 64), float(number))}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (with_adapter, "only ENABLE_UCM_PATCH=1"),
        (with_embeddings, "prompt embeddings"),
        (lambda _: with_media_item("image", "a" * 64), "an image, which only ENABLE_UCM_PATCH=1"),
        (lambda number: with_media_item("video", str(number) * 64), "a video, which only"),
        (lambda number: with_media_item("lidar", str(number) * 64), "lidar input"),
    ],
)
def test_an_input_outside_the_key_bypasses_the_cache(start, store, caplog, fields, named):
    for number in (1, 2):
        assert answer_with(start(), identity=number, **fields(number)).cached_tokens == 0
        assert len(block_files(store)) == (0 if number == 1 else 4)
        start().answer(PROMPT)
    assert sum("bypasses the cache" in line and named in line for line in caplog.messages) == 2


@pytest.mark.usefixtures("patched")
def test_a_hit_ends_at_another_image_or_one_in_another_place(start):
    images = [("a", 0), ("a", 0), ("b", 0), ("a", 1)]
    jobs = [
        answer_with(start(), **with_media_item("image", name * 64, 2 * BLOCK + shift))
        for name, shift in images
    ]
    assert [job.cached_tokens // BLOCK for job in jobs] == [0, 4, 2, 2]


@pytest.mark.usefixtures("patched")
def test_an_image_misses_on_a_server_that_prepares_images_otherwise(start):
    image = with_media_item("image", "a" * 64, 2 * BLOCK)
    answer_with(start(), **image)
    changes = {"model_config.hf_image_processor_config": {"image_mean": 0}}
    assert answer_with(start(changes=changes), **image).cached_tokens == 2 * BLOCK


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
    ("options", "field", "name"),
    [
        (lambda _: {"cache_namespace": "blue"}, "cache_namespace", "cache_namespace"),
        (lambda _: {"ranks": 2}, "ranks", "--tensor-parallel-size"),
        (lambda _: {"changes": {"model_config.dtype": torch.bfloat16}}, "dtype", "--dtype"),
        (
            lambda _: {"changes": {"model_config.quantization": "fp8"}},
            "quantization",
            "--quantization",
        ),
        (
            lambda _: {"changes": {"cache_config.cache_dtype": "fp8_e5m2"}},
            "kv_cache_dtype",
            "--kv-cache-dtype",
        ),
        (with_other_rope, "model_config", r"rope_\S+ in config.json or --hf-overrides"),
        (with_other_order, "ranks", "the KV layout"),
    ],
)
def test_another_configuration_misses_and_its_manifest_says_why(
    start, store, template, options, field, name, caplog, capsys, monkeypatch
):
    monkeypatch.setattr(mounts, "_COMPARE_S", 60)
    start().answer(PROMPT)
    assert start(**options(template)).answer(PROMPT).cached_tokens == 0
    one, other = (json.loads(p.read_text())["fields"] for p in store.glob("*/*/manifest.json"))
    assert [key for key in one | other if one.get(key) != other.get(key)] == [field]
    assert re.search(rf"is new, and shares no blocks with \w+, because {name} is ", caplog.text)
    assert main(["store", "explain", str(store)]) == 0
    assert re.search(rf"because\n  {name} is ", capsys.readouterr().out)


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
            assert start().answer(PROMPT).cached_tokens == 0
        finally:
            parameter.data = original
    assert start().answer(PROMPT).cached_tokens == 4 * BLOCK


def test_what_does_not_shape_kv_does_not_split_the_cache(start):
    start().answer(PROMPT)
    changes = {"model_config.model": "/elsewhere", "model_config.max_model_len": 512}
    assert (
        start(changes=changes, blocks=50, io_direct=True).answer(PROMPT).cached_tokens == 4 * BLOCK
    )


def test_weights_that_a_kernel_has_taken_away_are_refused(start, template, monkeypatch):
    # A template that booted under the patches has checkpoint samples, which would cover the weight.
    monkeypatch.setattr("ucm_adapt.model.loading._records", {})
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
        ("speculative_config", SimpleNamespace(method="medusa", speculator_config=None), "medusa"),
        ("cache_config.cache_dtype", "fp8_inc", "--kv-cache-dtype fp8_inc"),
        ("parallel_config.enable_elastic_ep", True, "--enable-elastic-ep"),
        ("weight_transfer_config", object(), "--weight-transfer-config"),
        ("model_config.enable_sleep_mode", True, "--enable-sleep-mode"),
        ("model_config.runner_type", "pooling", "pooling"),
        ("parallel_config.distributed_executor_backend", "external_launcher", "external_launcher"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(start, setting, value, named):
    with pytest.raises(UnsupportedError, match=named):
        start(changes={setting: value})


def test_a_setting_that_only_some_releases_have_is_refused_where_they_do(start, template):
    cache = template.core.vllm_config.cache_config
    settings = [name for name in ("calculate_kv_scales", "use_replayssm") if hasattr(cache, name)]
    assert settings
    for name in settings:
        with pytest.raises(UnsupportedError, match=f"--{name.replace('_', '-')}"):
            start(changes={f"cache_config.{name}": True})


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
    write_markers = markers.write_markers

    def on_another_disk(config):
        marks = write_markers(config)
        Path(marks[str(store)]).unlink()
        return marks

    monkeypatch.setattr(markers, "write_markers", on_another_disk)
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
    start(ranks=2, stream_number=2)
    assert sum("stream_number has no effect" in message for message in caplog.messages) == 1
