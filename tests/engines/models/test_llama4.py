"""Chunked local attention: a window that empties at every multiple of the attention chunk."""

import contextlib

import pytest

from tests.block_files import block_files, group_of
from tests.cpu_engines.models import make_model
from tests.engines.support.harness import BLOCK, Engine, ucm
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt
from tests.engines.support.restarts import check_restart
from tests.engines.support.template import Template
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Outcome

pytestmark = pytest.mark.usefixtures("patched")

ATTENTION_CHUNK = 4 * BLOCK
LOCAL_GROUPS = 3
# A stored chunk is shorter than the attention chunk, does not divide it, or is longer.
each_chunk_size = pytest.mark.parametrize("chunk_tokens", [2 * BLOCK, 3 * BLOCK, 16 * BLOCK])


@pytest.fixture
def kind():
    return "llama 4"


def loaded_blocks(engine):
    return engine.ranks[0].transfers.load_counts[Outcome.OK]


def test_a_restart_restores_every_group(model_of, store):
    check_restart(model_of("llama 4"), store, hit_tokens=ATTENTION_CHUNK + 2 * BLOCK)


@pytest.mark.full
@pytest.mark.parametrize(
    "llm_args", [{}, {"disable_hybrid_kv_cache_manager": True}], ids=["own groups", "one group"]
)
def test_hits_at_and_after_a_chunks_end_match_transformers(model_of, store, llm_args):
    prompts = {blocks: prompt(blocks * BLOCK + 5, seed=blocks) for blocks in (3, 8, 9)}
    for is_stored in (False, True):
        with running_llm(model_of("llama 4"), store, **llm_args) as engine:
            for blocks, tokens in prompts.items():
                assert engine.correct_hits(tokens) == (blocks if is_stored else 0)


@pytest.mark.full
def test_a_model_with_no_other_kind_of_layer_is_refused(tmp_path, store):
    model = make_model(tmp_path / "model", "llama 4", num_hidden_layers=3)
    refused = pytest.raises(UnsupportedError, match="chunked local attention in every layer")
    with refused, running_llm(model, store):
        pass


@each_chunk_size
@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize("blocks", [7, 8, 9])
def test_a_hit_loads_local_blocks_only_since_the_attention_chunks_start(
    start, chunk_tokens, use_layerwise, blocks
):
    tokens = prompt(blocks * BLOCK + 5)
    start(chunk_tokens=chunk_tokens).answer(tokens)
    engine = start(chunk_tokens=chunk_tokens, use_layerwise=use_layerwise, prefix_caching=True)
    assert engine.answer(tokens, 3).cached_tokens == blocks * BLOCK
    assert loaded_blocks(engine) == blocks + LOCAL_GROUPS * (blocks % 4)
    assert engine.answer(tokens).cached_tokens == blocks * BLOCK  # This is a local hit.


@each_chunk_size
def test_without_its_local_blocks_a_hit_ends_where_the_attention_chunk_starts(
    start, store, template, chunk_tokens
):
    tokens = prompt(11 * BLOCK + 5)
    start(chunk_tokens=chunk_tokens).answer(tokens)
    groups = template.worker_kv_config.kv_cache_groups
    for path in block_files(store):
        if groups[group_of(path)].layer_names == ["model.layers.1.self_attn.attn"]:
            path.unlink()
    assert start(chunk_tokens=chunk_tokens).answer(tokens).cached_tokens == 8 * BLOCK
    assert start(chunk_tokens=chunk_tokens).answer(tokens).cached_tokens == 11 * BLOCK


@each_chunk_size
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_each_turn_of_a_chat_hits_the_last(start, caplog, chunk_tokens, async_scheduling):
    tokens, stored = prompt(BLOCK + 3), 0
    for turn, answer_tokens in enumerate([46, 20, 150, 31, 1]):
        engine = start(chunk_tokens=chunk_tokens, async_scheduling=async_scheduling, chunk=40)
        job = engine.answer(tokens, answer_tokens)
        assert job.cached_tokens == stored
        tokens, stored = job.tokens + prompt(7, turn), (len(job.tokens) - 1) // BLOCK * BLOCK
    assert "can never hit" not in caplog.text


@each_chunk_size
@pytest.mark.parametrize("blocks", [8, 9])
def test_a_handoff_reaches_the_prompts_last_boundary(start, store, chunk_tokens, blocks):
    def engine(role):
        return start(kv_transfer=ucm(store, chunk_tokens=chunk_tokens) | {"kv_role": role})

    tokens = prompt(blocks * BLOCK + 5)
    named = engine("kv_producer").answer(tokens).params
    assert engine("kv_consumer").answer(tokens, 3, params=named).cached_tokens == blocks * BLOCK


@pytest.mark.full
def test_the_published_chunk_of_8192_tokens_is_stored_in_chunks_of_256(tmp_path, store):
    sizes = {"attention_chunk_size": 8192, "max_position_embeddings": 18_000}
    model = make_model(tmp_path / "model", "llama 4", **sizes)
    template = Template.boot(model, blocks=5000, max_model_len=18_000)

    def restart():
        engine = Engine(template, store, chunk_tokens=256, blocks=5000, chunk=2048)
        return contextlib.closing(engine)

    document = prompt(2 * 8192 + 1000)
    with restart() as engine:
        engine.answer(document)
    # Where a prompt leaves the document, where its hit ends, and the local tokens that it loads.
    for shared, hit, local in [(17384, 17376, 992), (16400, 16384, 0), (12000, 11776, 3584)]:
        with restart() as engine:
            assert engine.answer(document[:shared] + prompt(5, seed=1)).cached_tokens == hit
            assert loaded_blocks(engine) == (hit + LOCAL_GROUPS * local) // BLOCK
