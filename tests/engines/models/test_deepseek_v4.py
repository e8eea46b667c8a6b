"""DeepSeek V4 and V4.1 restart and hit on the real engine, with the blocks that a GPU would use."""

import pytest
import torch
from vllm.models import deepseek_v4
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

from tests.block_files import block_files, flip_a_byte, forge_zeroed_kv, group_of
from tests.cpu_engines.flagships import llm_args_of
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import prompt
from tests.engines.support.compressed import COMPRESSED_KINDS, REPLAYING_KINDS
from tests.engines.support.harness import ucm
from tests.engines.support.llm import configure, generate, running_llm
from tests.engines.support.restarts import check_restart
from ucm_adapt.compat.matrix import flag
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Outcome

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

HIT = 256
COMPRESSED = ["attn", "attn.indexer.k_cache"]
WINDOW = ["attn.swa_cache"]
STATES = ["attn.compressor.state_cache", "attn.indexer.compressor.state_cache"]


def short_names(caches):
    return {name.partition(".N.")[2] for name in caches}


def test_v4_needs_its_compressed_kv_its_indexer_its_windows_and_its_states(model_of, store):
    # A compressor of 128 tokens has just finished an entry wherever a hit can end.
    unread = ["model.layers.1.attn.compressor.state_cache"]
    model, llm_args = model_of("deepseek v4"), llm_args_of("deepseek v4")
    caches = check_restart(model, store, HIT, unread=unread, **llm_args)
    assert short_names(caches) == {*COMPRESSED, *WINDOW, *STATES}


def test_v4s_draft_predicts_the_same_after_a_hit_unless_its_window_is_zeroed(
    model_of, store, monkeypatch
):
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    model, llm_args = model_of("deepseek v4"), llm_args_of("deepseek v4") | drafting
    sound, zeroed = prompts = [prompt(HIT + 5, seed) for seed in range(2)]
    logits, compute_logits = [], deepseek_v4.DeepSeekV4MTP.compute_logits

    def record_logits(*args, **kwargs):
        logits.append(compute_logits(*args, **kwargs))
        return logits[-1]

    def first_draft(llm, tokens):
        logits.clear()
        answer, hits = llm.ask(tokens)
        return answer, hits, logits[0]

    monkeypatch.setattr(deepseek_v4.DeepSeekV4MTP, "compute_logits", record_logits)
    with running_llm(model, store, **llm_args) as cold:
        expected = [first_draft(cold, sound)]
        before = set(block_files(store))
        expected.append(first_draft(cold, zeroed))
        for group, shard in cold.transfers._shards.by_group.items():
            parts = [part for part, layer in enumerate(shard.layers) if ".layers.4." in layer]
            for path in set(block_files(store)) - before:
                if parts and group_of(path) == group:
                    forge_zeroed_kv(path, parts)

    with running_llm(model, store, **llm_args) as restarted:
        for tokens, (cold_answer, cold_hits, cold_logits) in zip(prompts, expected, strict=True):
            answer, hits, draft_logits = first_draft(restarted, tokens)
            assert (cold_hits, hits) == (0, 1) and answer.matches(cold_answer)
            assert torch.allclose(draft_logits, cold_logits, atol=1e-4) is (tokens is sound)


@pytest.mark.parametrize("kind", COMPRESSED_KINDS)
def test_a_failed_load_is_computed_and_saved_again(model_of, store, kind):
    model, llm_args, tokens = model_of(kind), llm_args_of(kind), prompt(HIT + 5)
    with running_llm(model, store, **llm_args) as cold:
        expected, _ = cold.ask(tokens)
    for path in block_files(store):
        flip_a_byte(path)

    with running_llm(model, store, **llm_args) as restarted:
        answer, hits = restarted.ask(tokens)
        assert hits and answer.matches(expected)
        assert restarted.transfers.load_counts[Outcome.DAMAGED]
    with running_llm(model, store, **llm_args) as again:
        assert again.ask(tokens, 1)[1] == hits
        assert set(again.transfers.load_counts) == {Outcome.OK}


if "deepseek v4.1" in COMPRESSED_KINDS:

    def test_v41_without_a_replay_needs_its_windows_and_answers_as_without_a_cache(model_of, store):
        llm_args = llm_args_of("deepseek v4.1")
        if REPLAYING_KINDS:
            llm_args["swa_bounded_replay"] = False
        caches = check_restart(model_of("deepseek v4.1"), store, HIT, **llm_args)
        assert short_names(caches) == {*COMPRESSED, *WINDOW}


if REPLAYING_KINDS:

    def test_v41_needs_only_its_compressed_kv_and_its_indexer_to_replay(model_of, store):
        model, llm_args = model_of("deepseek v4.1"), llm_args_of("deepseek v4.1")
        caches = check_restart(model, store, HIT, replays=True, **llm_args)
        assert short_names(caches) == {*COMPRESSED}

    def test_a_server_that_replays_says_so_and_shares_nothing_with_an_exact_one(model_of, store):
        model, llm_args = model_of("deepseek v4.1"), llm_args_of("deepseek v4.1")
        for replays in (True, False):
            with running_llm(model, store, swa_bounded_replay=replays, **llm_args) as llm:
                assert any("add --no-swa-bounded-replay" in line for line in llm.log) is replays
        assert len(list(store.glob("*/*/manifest.json"))) == 2

    def test_v41_is_refused_where_it_is_told_to_replay_but_cannot(model_of, store, monkeypatch):
        build = DeepseekV4SWACache.__init__

        def build_as_on_some_amd_gpus(*args, **kwargs):
            build(*args, **kwargs | {"bounded_replay": False})

        monkeypatch.setattr(DeepseekV4SWACache, "__init__", build_as_on_some_amd_gpus)
        with (
            pytest.raises(UnsupportedError, match="add --no-swa-bounded-replay"),
            running_llm(model_of("deepseek v4.1"), store, **llm_args_of("deepseek v4.1")),
        ):
            pass

    def test_v41_saves_after_a_replay_what_vllms_own_cache_would_keep(model_of, store):
        model, llm_args = model_of("deepseek v4.1"), llm_args_of("deepseek v4.1")
        turns = [prompt(3 * HIT)[:length] for length in (HIT + 5, 2 * HIT + 5, 2 * HIT + 9)]
        with in_process(model, **llm_args) as one_engine:
            expected = [generate(one_engine, tokens, 2) for tokens in turns]

        # Each turn saves a longer tail of one chunk, and so saves the replayed tokens again.
        for number, tokens in enumerate(turns):
            with running_llm(model, store, {"chunk_tokens": 3 * HIT}, **llm_args) as restarted:
                answer, hits = restarted.ask(tokens, 2)
                assert hits * restarted.alignment == number * HIT
                assert answer.matches(expected[number])


if flag("vllm", "ngrams_on_v1_runner"):

    def test_v41s_ngram_embeddings_need_the_v2_runner(model_of, store, monkeypatch):
        model, llm_args = model_of("deepseek v4.1"), llm_args_of("deepseek v4.1")
        llm_args["hf_overrides"] = {"engram_layer_ids": [1]}
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        configure(model, ucm(store), **llm_args)
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
        with pytest.raises(UnsupportedError, match="set VLLM_USE_V2_MODEL_RUNNER=1"):
            configure(model, ucm(store), **llm_args)
