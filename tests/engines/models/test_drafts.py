"""A hit restores a draft's KV too. That cannot change an answer, so its logits have to show it."""

import contextlib
import importlib.util
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import vllm
from vllm.config import SpeculativeConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tests.block_files import block_files, forge_zeroed_kv, group_of
from tests.cpu_engines.drafts import (
    add_mtp_layer,
    make_draft,
    make_latent_draft,
    make_parallel_draft,
)
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import Answer, prompt
from tests.engines.support.harness import BLOCK, is_needed, patches
from tests.engines.support.llm import generate, running_llm
from ucm_adapt.compat.matrix import flag
from ucm_adapt.errors import UnsupportedError

WINDOW = 2 * BLOCK

CASES = [
    pytest.param("dflash", WINDOW, "1", id="dflash with a window"),
    pytest.param("dflash", None, "1", id="dflash", marks=pytest.mark.full),
    pytest.param("dspark", None, "1", id="dspark", marks=pytest.mark.full),
    pytest.param("dspark", WINDOW, "1", id="dspark with a window", marks=pytest.mark.full),
]
if importlib.util.find_spec("vllm.v1.worker.gpu_model_runner"):
    CASES.append(pytest.param("dflash", None, "0", id="dflash-V1 runner", marks=pytest.mark.full))


class Run(NamedTuple):
    """A request's answer, and the logits of the first tokens that were drafted after its prompt."""

    answer: Answer
    draft_logits: torch.Tensor

    def drafts_like(self, other):
        return torch.allclose(self.draft_logits, other.draft_logits, atol=1e-3)


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker


def draft_of(llm):
    return worker_of(llm).get_draft_model()


def run(llm, tokens):
    def forget_earlier_chunks(model, args, kwargs):
        if kwargs["positions"][0] < len(tokens):
            logits.clear()

    target = worker_of(llm).get_model()
    (head,) = (each for each in draft_of(llm).modules() if isinstance(each, LogitsProcessor))
    logits = []
    with (
        target.register_forward_pre_hook(forget_earlier_chunks, with_kwargs=True),
        head.register_forward_hook(lambda _, inputs, output: logits.append(output.clone())),
    ):
        return Run(generate(llm, tokens, 3), logits[0])


def zero_the_drafts_kv(engine, files):
    layers = {getattr(each, "layer_name", None) for each in draft_of(engine.llm).modules()}
    for path in files:
        stored = engine.transfers._shards.by_group[group_of(path)].layers
        if parts := [part for part, layer in enumerate(stored) if layer in layers]:
            forge_zeroed_kv(path, parts)


def check_draft(model, store, draft, **llm_args):
    """After a restart, a hit answers and drafts as an uncached run does, unless its KV is zeros."""
    with running_llm(model, store, speculative_config=draft, **llm_args) as cold:
        blocks = max(96 // cold.alignment, 2)
        prompts = [prompt(blocks * cold.alignment + 5, seed) for seed in range(2)]
        assert cold.ask(prompts[0], 1)[1] == 0
        sound_files = set(block_files(store))
        assert cold.ask(prompts[1], 1)[1] == 0
        zero_the_drafts_kv(cold, set(block_files(store)) - sound_files)
    with in_process(model, speculative_config=draft, **llm_args) as uncached:
        expected = [run(uncached, tokens) for tokens in prompts]
    with running_llm(model, store, speculative_config=draft, **llm_args) as restarted:
        sound, zeroed = (run(restarted.llm, tokens) for tokens in prompts)
        hits = re.findall(r"hit external: (\d+)", "\n".join(restarted.log))
        # With any draft, older releases keep a hybrid's last state one block sooner.
        least = blocks - restarted.core.scheduler.kv_cache_config.has_mamba_layers
        assert len(hits) == 2 and all(least <= int(each) <= blocks for each in hits)
    assert sound.answer.matches(expected[0].answer) and sound.drafts_like(expected[0])
    assert zeroed.answer.matches(expected[1].answer) and not zeroed.drafts_like(expected[1])


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(("method", "window", "v2_runner"), CASES)
def test_a_parallel_drafts_kv_is_restored(
    model, store, tmp_path, monkeypatch, method, window, v2_runner
):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", v2_runner)
    check_draft(model, store, make_parallel_draft(tmp_path / "draft", model, method, window))


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_an_eagle_drafts_kv_is_restored(model, store, tmp_path):
    check_draft(model, store, make_draft(tmp_path / "draft", model))


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_an_mtp_layers_kv_is_restored_under_the_models_own_name_for_it(model_of, store, tmp_path):
    model = add_mtp_layer(tmp_path / "model", model_of("mla"))
    check_draft(model, store, {"method": "deepseek_mtp", "num_speculative_tokens": 1})


@pytest.mark.full
@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_parallel_draft_shares_a_prefix_whatever_follows_it(model, store, tmp_path, method):
    options = {"speculative_config": make_parallel_draft(tmp_path / "d", model, method, WINDOW)}
    stored = prompt(6 * BLOCK)
    diverging = [*stored[: 3 * BLOCK], 0, 0, 0]
    with in_process(model, **options) as uncached:
        expected = run(uncached, diverging)
    with running_llm(model, store, {"use_layerwise": True}, **options) as engine:
        engine.ask(stored, 1)
        assert engine.llm.reset_prefix_cache()
        hit = run(engine.llm, diverging)
        assert any("hit external: 3" in line for line in engine.log)
        assert any("a draft model runs after the pass" in line for line in engine.log)
    assert hit.answer.matches(expected.answer) and hit.drafts_like(expected)


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_a_parallel_draft_misses_if_its_kv_would_differ(model, store, tmp_path, monkeypatch):
    def hits_with(speculation):
        with running_llm(model, store, speculative_config=speculation) as engine:
            return engine.ask(prompt(2 * BLOCK + 5), 1)[1]

    draft = make_parallel_draft(tmp_path / "draft", model, "dflash")
    retrained = make_parallel_draft(tmp_path / "retrained", model, "dflash", seed=2)
    launches = draft, retrained, draft | {"kv_cache_dtype": "fp8"}, None, draft
    assert list(map(hits_with, launches)) == [0, 0, 0, 0, 2]
    monkeypatch.setenv("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM", "1")
    assert [hits_with(draft), hits_with(None)] == [0, 2]


if "prefill_context_kv_only" in inspect.get_annotations(SpeculativeConfig):

    @pytest.mark.full
    @pytest.mark.usefixtures("patched")
    def test_a_prefill_server_that_frees_its_drafts_weights_serves_a_decode_server(
        model, store, tmp_path
    ):
        draft = make_parallel_draft(tmp_path / "draft", model, "dflash", WINDOW)
        tokens, only_kv = prompt(6 * BLOCK + 5), draft | {"prefill_context_kv_only": True}
        with in_process(model, speculative_config=draft) as uncached:
            expected = run(uncached, tokens)
        with running_llm(model, store, speculative_config=only_kv) as prefill:
            assert any(not each.numel() for each in draft_of(prefill.llm).parameters())
            prefill.ask(tokens, 1)
        with running_llm(model, store, speculative_config=draft) as decode:
            hit = run(decode.llm, tokens)
            assert any("hit external: 6" in line for line in decode.log)
        assert hit.answer.matches(expected.answer) and hit.drafts_like(expected)


if not flag("vllm", "drafts_misplace_states"):  # Those releases refuse a hybrid with a draft.

    @pytest.mark.full
    @pytest.mark.usefixtures("patched")
    def test_a_hybrids_draft_is_restored_beside_its_states(model_of, store, tmp_path):
        model = model_of("gated delta")
        check_draft(model, store, make_parallel_draft(tmp_path / "draft", model, "dflash", WINDOW))


_KIMI_K3 = Path(vllm.__file__).parent / "models/kimi_k3/nvidia/model.py"
if _KIMI_K3.exists() and re.search(
    r"class KimiLinearForCausalLM\([^)]*Eagle3", _KIMI_K3.read_text()
):

    @pytest.mark.full
    @pytest.mark.usefixtures("patched")
    def test_kimi_k3s_draft_with_latents_is_restored(model_of, store, tmp_path):
        model = model_of("kimi k3")
        # One release expects the checkpoint to have the rows with which it pads a projection.
        options = {"model_loader_extra_config": {"enable_weights_track": False}}
        check_draft(model, store, make_latent_draft(tmp_path / "draft", model), **options)


if is_needed("connector", "keep_draft_windows"):

    @pytest.mark.full
    @pytest.mark.parametrize(
        ("patching", "named"),
        [
            (contextlib.nullcontext, "sliding-window layers .* only with ENABLE_UCM_PATCH=1"),
            (lambda: patches(without=["keep_draft_windows"]), "DFlashSlidingWindowManager"),
        ],
        ids=["no patches", "all others"],
    )
    def test_a_drafts_window_is_refused_without_its_patch(model, store, tmp_path, patching, named):
        draft = make_parallel_draft(tmp_path / "draft", model, "dflash", WINDOW)
        with (
            patching(),
            pytest.raises(UnsupportedError, match=named),
            running_llm(model, store, speculative_config=draft),
        ):
            pass
