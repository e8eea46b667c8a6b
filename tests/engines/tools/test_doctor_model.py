"""`ucm-adapt doctor --model`, held against real starts of vLLM."""

import json
import re

import pytest

from tests import most_served
from tests.cpu_engines.server import connector
from tests.doctor_verdicts import run, run_with_peak_memory, verdict_of
from tests.engines.support.harness import ucm
from tests.engines.support.llm import configure, running_llm
from tests.scenarios.doctor_model import BadLaunches
from ucm_adapt.compat.matrix import flag
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.sizes import GIB

WINDOW_TOKENS = 64  # in the tiny model with a sliding window
FLAGS = ("--dtype", "bfloat16", "--enable-prefix-caching")


def real_sizes(model, store, **llm_args):
    """Starts vLLM, and returns the bytes that it saves of a token, a window and a state."""
    sizes = {"token_bytes": 0, "window_bytes": 0, "state_bytes": 0}
    with running_llm(model, store, dtype="bfloat16", enable_prefix_caching=True, **llm_args) as llm:
        (logged,) = re.findall(r"blocks of ([\d +]+) bytes", "\n".join(llm.log))
        managers = llm.core.scheduler.kv_cache_manager.coordinator.single_type_managers
    for manager, size in zip(managers, map(int, logged.split("+")), strict=True):
        unit, blocks = {
            "FullAttentionManager": ("token_bytes", 1 / manager.block_size),
            "SlidingWindowManager": ("window_bytes", WINDOW_TOKENS / manager.block_size),
            "MambaManager": ("state_bytes", 1),
        }[type(manager).__name__]
        sizes[unit] += round(size * blocks)
    return sizes


@pytest.mark.parametrize(
    "kind",
    [
        "sliding window",
        *(
            pytest.param(kind, marks=pytest.mark.full)
            for kind in ("dense", "gated delta", "mamba2")
        ),
    ],
)
def test_the_sizes_are_those_of_a_real_start(model_of, store, patched, kind):
    # vLLM builds Qwen3-Next without experts only with our test plugin. They have no KV.
    experts = ("--hf-overrides", '{"num_experts": 16}') if kind == "gated delta" else ()
    aligned = ("--mamba-cache-mode", "align") if flag("vllm", "has_mamba_cache_mode") else ()
    verdict = verdict_of(model_of(kind), *FLAGS, *experts, *(aligned if kind == "mamba2" else ()))

    assert (verdict["outcome"], verdict["status"]) == ("cached", 0), verdict["reason"]
    real = real_sizes(model_of(kind), store)
    assert {unit: verdict[unit] for unit in real} == real


@pytest.mark.full
def test_a_huge_model_on_many_ranks_takes_little_memory_and_counts_a_head_once(tmp_path):
    model = most_served.write_config(most_served.named("Llama 3.3 70B"), tmp_path)
    flags = ("-tp", 16, "-pp", 2, "--nnodes", 4, "--kv-cache-dtype", "fp8")
    status, text, peak_bytes = run_with_peak_memory(model, *flags)

    assert status == 0, text
    assert "a token   160.0 KiB (163,840 bytes) in the store" in text
    assert "full attention: 160.0 KiB, and 20.0 KiB on a rank" in text
    assert "assumed   each rank has an NVIDIA H200" in text
    # The rank's weights alone would take 8 GiB, and importing torch takes over 100 MiB.
    assert 0.1 * GIB < peak_bytes < 3 * GIB


@pytest.mark.full
def test_context_parallelism_divides_a_ranks_bytes_and_not_the_stores(tmp_path):
    model = most_served.write_config(most_served.named("DeepSeek V3.1"), tmp_path)

    verdict = verdict_of(model, "-tp", 8, "--decode-context-parallel-size", 4)

    latent_bytes = 61 * (512 + 64) * 2
    (cache,) = verdict["caches"]
    assert (cache["stored_bytes"], cache["rank_bytes"]) == (latent_bytes, latent_bytes / 4)


@pytest.mark.full
def test_a_flag_is_refused_in_the_words_of_a_real_start(model, store, patched):
    with pytest.raises(UnsupportedError) as real:
        configure(model, ucm(store), runner="pooling")

    verdict = verdict_of(model, "--runner", "pooling")

    assert (verdict["outcome"], verdict["status"]) == ("refused", 1)
    assert verdict["reason"] == str(real.value)
    assert verdict["token_bytes"] is None


@pytest.mark.full
def test_built_layers_are_refused_in_the_words_of_a_real_start(corrupt_model, store, patched):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = corrupt_model(rope_parameters=rope, max_position_embeddings=256)
    with (
        pytest.raises(UnsupportedError) as real,
        running_llm(model, store, model_impl="transformers", max_model_len=1024),
    ):
        pass

    verdict = verdict_of(model, *FLAGS, "--model-impl", "transformers", "--max-model-len", 1024)

    assert (verdict["outcome"], verdict["reason"]) == ("refused", str(real.value))


@pytest.mark.full
def test_without_the_patches_adapters_and_images_bypass_and_the_store_is_untouched(model_of, store):
    ours = json.dumps(connector({"storage_backends": str(store)}, "ucm_adapt.vllm"))
    flags = (*FLAGS, "--enable-lora", "--kv-transfer-config", ours)

    verdict = verdict_of(model_of("qwen2.5-vl"), *flags, ENABLE_UCM_PATCH="0")

    assert verdict["outcome"] == "cached", verdict["reason"]
    assert [each.split(",")[0] for each in verdict["bypasses"]] == ["a LoRA adapter", "an image"]
    assert not any(store.iterdir())


@pytest.mark.full
def test_a_launch_with_another_connector_bypasses(model):
    other = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
    status, text = run(model, "--kv-transfer-config", other)

    assert status == 1
    assert "names NixlConnector, which is not our connector\nThis launch would bypass" in text


@pytest.mark.full
def test_a_model_that_the_engine_cannot_build_is_undecided(model):
    verdict = verdict_of(model, *FLAGS, "--attention-backend", "FLASHMLA")

    assert (verdict["outcome"], verdict["status"]) == ("undecided", 3)
    assert "FLASHMLA" in verdict["reason"]


class TestBadLaunches(BadLaunches):
    pass
