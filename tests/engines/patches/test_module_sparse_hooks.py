"""Sparse attention on a real engine matches the masked reference, and needs each of its patches."""

import contextlib
import importlib.util
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.cpu_engines.models import Answer, reference
from tests.cpu_engines.server import Server, connector
from tests.engines.support.client import complete
from tests.engines.support.gpu_backends import backend
from tests.engines.support.harness import BLOCK, patches
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt
from tests.engines.support.sparse_reference import MaskedReference
from tests.sparse import example
from ucm_adapt.errors import CompatibilityError
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.sparse.selector import Selector

full = pytest.mark.full
PROMPT = prompt(14 * BLOCK - 3)  # The answer crosses into a new block after three tokens.
RUNNERS = [pytest.param("1", id="V2")]
if importlib.util.find_spec("vllm.v1.worker.gpu_model_runner"):
    RUNNERS.append(pytest.param("0", id="V1", marks=full))


@pytest.fixture(params=RUNNERS)
def v2_runner(request, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", request.param)
    return request.param == "1"


@contextlib.contextmanager
def sparse(model, store, name="ESA", ratio=0.3, settings=(), without=(), **llm_args):
    """Yields an engine with sparse attention, and the reference that it should match."""
    settings = {
        "ucm_sparse_config": {name: {"sparse_ratio": ratio, "min_blocks": 4}},
        **dict(settings),
    }
    with patches(without), running_llm(model, store, settings, **llm_args) as engine:
        yield (
            engine,
            MaskedReference(model, method.load(SparseConfig(name)), ratio, engine.alignment),
        )


def ask_together(engine, prompts, count):
    sampling = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)
    requests = [{"prompt_token_ids": tokens} for tokens in prompts]
    answers = []
    for result in engine.llm.generate(requests, sampling, use_tqdm=False):
        tokens, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        chosen = [each[token].logprob for each, token in zip(logprobs, tokens, strict=True)]
        answers.append(Answer(tokens, chosen))
    engine.settle()
    return answers


def is_sparse(masked, tokens, answer):
    """Tells whether the answer matches the sparse reference, and differs from dense attention's."""
    count = len(answer.tokens)
    is_dense = answer.matches(reference(masked.directory, tokens, count))
    return masked.matching(tokens, answer) == count and not is_dense


def spy(name):
    return mock.patch.object(Selector, name, autospec=True, side_effect=getattr(Selector, name))


def had_a_mixed_batch(steps):
    return {True, False} in ({row.decodes for row in call.args[1]} for call in steps.mock_calls)


def in_order(step_tokens):
    """Returns options that turn lookups off, so that no request overtakes another."""
    return {"settings": {"persist_token_threshold": 1000}, "max_num_batched_tokens": step_tokens}


@pytest.mark.parametrize("kv_type", ["auto", pytest.param("fp8", marks=full)])
def test_a_ratio_of_one_is_dense_attention_to_the_last_bit(model, store, v2_runner, kv_type):
    no_hits = {"settings": {"persist_token_threshold": 1000}, "enable_prefix_caching": False}
    with sparse(model, store, "GSA", 1.0, kv_cache_dtype=kv_type, **no_hits) as (engine, _):
        with spy("_weigh") as weighed:
            (answer,) = ask_together(engine, [PROMPT], 6)
        assert weighed.called
        assert answer.matches(reference(model, PROMPT, 6)) is (kv_type == "auto")
        get_kv_transfer_group()._sparse.close()
        with spy("before_layer") as hooked:
            assert ask_together(engine, [PROMPT], 6) == [answer]
        assert not hooked.called


def test_a_mixed_batch_equals_masked_attention_and_leaves_prefill_exact(model, store, v2_runner):
    prompts = [prompt(12 * BLOCK + 1, seed=1), prompt(20, seed=2), PROMPT]
    with sparse(model, store, **in_order(6 * BLOCK)) as (engine, masked):
        with spy("begin_step") as steps:
            long, short, last = ask_together(engine, prompts, 10)
        assert had_a_mixed_batch(steps)
        assert is_sparse(masked, prompts[0], long) and is_sparse(masked, PROMPT, last)
        assert short.matches(reference(model, prompts[1], 10))
        (next_turn,) = ask_together(engine, [PROMPT + last.tokens], 1)
        assert next_turn.matches(reference(model, PROMPT + last.tokens, 1))


@full
@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize("name", ["ESA", "GSAOnDevice", "KVStarMultiStep"])
def test_blocks_that_a_dense_server_stored_are_chosen_from(model, store, name, use_layerwise):
    with running_llm(model, store) as dense:
        dense.ask(PROMPT, 1)
    with sparse(model, store, name, 0.4, {"use_layerwise": use_layerwise}) as (engine, masked):
        answer, hits = engine.ask(PROMPT, 7)
        assert hits == 13 and is_sparse(masked, PROMPT, answer)


@full
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_preempted_request_is_prefilled_exactly_and_goes_on_sparsely(
    model, store, v2_runner, async_scheduling
):
    prompts = [prompt(11 * BLOCK - 4, seed) for seed in range(2)]
    small = {"num_gpu_blocks_override": 23, "max_model_len": 13 * BLOCK}
    with sparse(model, store, async_scheduling=async_scheduling, **small) as (engine, masked):
        stops = []
        for tokens, answer in zip(prompts, ask_together(engine, prompts, 12), strict=True):
            stops.append(stop := masked.matching(tokens, answer))
            if stop < 12:
                rest = Answer(answer.tokens[stop:], answer.logprobs[stop:])
                assert is_sparse(masked, tokens + answer.tokens[:stop], rest)
        assert 1 < min(stops) < 12


@full
def test_it_goes_on_after_a_sleep(model, store):
    with sparse(model, store, enable_sleep_mode=True) as (engine, masked):
        engine.ask(prompt(len(PROMPT), seed=1))
        engine.llm.sleep()
        engine.llm.wake_up()
        assert is_sparse(masked, PROMPT, engine.ask(PROMPT)[0])


@full
@pytest.mark.parametrize("kind", ["sliding window", "gated delta", "mamba2", "short convolution"])
def test_only_the_full_attention_layers_of_a_hybrid_are_narrowed(model_of, store, kind):
    with sparse(model_of(kind), store, ratio=0.6) as (engine, masked):
        tokens = prompt(6 * engine.alignment - 2)
        answer, _ = engine.ask(tokens, 5)
        assert is_sparse(masked, tokens, answer)
        engine.correct_hits(tokens + answer.tokens, 1)


@full
@pytest.mark.parametrize("name", ["FLASH_ATTN", "TRITON_ATTN"])
def test_the_gpu_backends_run_on_narrowed_metadata(model, store, name):
    prompts = [prompt(5 * BLOCK - 1), prompt(BLOCK + 3, seed=1)]
    with (
        backend(name),
        sparse(model, store, ratio=0.65, **in_order(5 * BLOCK)) as (engine, masked),
    ):
        layers = engine.core.vllm_config.compilation_config.static_forward_context.values()
        assert {layer.attn_backend.get_name() for layer in layers} == {name}
        with spy("begin_step") as steps:
            long, short = ask_together(engine, prompts, 3)
        assert had_a_mixed_batch(steps)
        assert is_sparse(masked, prompts[0], long)
        assert short.matches(reference(model, prompts[1], 3))


@full
def test_a_tensor_parallel_server_runs_the_manuals_method(model, store, tmp_path):
    config = connector({"storage_backends": str(store), "ucm_sparse_config": {example.NAME: {}}})
    env = {"ENABLE_SPARSE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    env["PYTHONPATH"] = str(example.install(tmp_path / "package"))
    flags = ("--tensor-parallel-size", 2, "--block-size", BLOCK, "--max-model-len", 512)
    with Server(model, config, *flags, directory=tmp_path, env=env) as server:
        answer, _ = complete(server, PROMPT, 8)
        assert is_sparse(MaskedReference(model, example.method(), ranks=2), PROMPT, answer)
        assert MaskedReference(model, example.method(), ranks=1).matching(PROMPT, answer) < 8
        assert "sparse attention changes answers" in server.log
        assert "ENABLE_SPARSE" not in server.log


@full
def test_each_stage_of_a_pipeline_narrows_its_own_layers(model, store, tmp_path):
    config = connector({"storage_backends": str(store), "ucm_sparse_config": {"ESA": {}}})
    flags = ("--pipeline-parallel-size", 2, "--block-size", BLOCK, "--max-model-len", 512)
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with Server(model, config, *flags, directory=tmp_path, env=env) as server:
        answer, _ = complete(server, PROMPT, 8)
    assert is_sparse(MaskedReference(model, method.load(SparseConfig("ESA"))), PROMPT, answer)


@full
def test_attention_is_dense_without_the_patch_that_follows_steps(model, store):
    with sparse(model, store, without=["follow_steps"]) as (engine, masked):
        answer, _ = engine.ask(PROMPT, 3)
        assert answer.matches(reference(model, PROMPT, 3)) and masked.matching(PROMPT, answer) == 1


@full
def test_a_batch_whose_order_is_not_known_stops_the_engine(model, store, v2_runner):
    without = ["order_rows" if v2_runner else "order_rows_on_v1"]
    with (
        sparse(model, store, without=without) as (engine, _),
        pytest.raises(CompatibilityError, match="the model runner went round"),
    ):
        engine.ask(PROMPT, 2)


@pytest.mark.parametrize("patched", [True, False])
def test_decoded_blocks_stay_out_of_the_prefix_cache_only_with_its_patch(start, patched):
    with patches(without=[] if patched else ["cache_prompts_only"]):
        engine = start(ucm_sparse_config={"ESA": {}}, prefix_caching=True)
        first = engine.answer(prompt(2 * BLOCK + 5), 2 * BLOCK)
        assert engine.answer(first.tokens).cached_tokens == (2 if patched else 4) * BLOCK
