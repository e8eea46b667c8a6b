"""How fine hits are with chunks of the default size, and what a chunk's faults cost."""

import functools

import pytest

from tests.block_files import block_files, chunk_file, flip_a_byte, forge_zeroed_kv, stored_blocks
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import WrongKV, prompt

pytestmark = pytest.mark.usefixtures("patched")

CHUNK = 256
PROMPT = prompt(2 * CHUNK + 6 * BLOCK + 5)
each_kind = pytest.mark.parametrize(
    "kind", ["dense", "gated delta", "sliding window", "window only", "mixed"]
)


@pytest.fixture
def start(start):
    return functools.partial(start, chunk_tokens=CHUNK, blocks=600)


@pytest.fixture
def align(template):
    return lambda tokens: tokens // template.block_size * template.block_size


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("step_tokens", [1024, 100])
def test_a_prompt_is_one_file_for_each_chunk_and_rank(start, store, caplog, ranks, step_tokens):
    start(ranks=ranks, chunk=step_tokens).answer(PROMPT)
    assert len(block_files(store)) == 3 * ranks and stored_blocks(store) == 38 * ranks
    engine = start(ranks=ranks)
    engine.answer(PROMPT)
    assert engine.ranks[0].faults.calls("open") == 3
    assert "total_blocks_num: 38, hit hbm: 0, hit external: 38" in caplog.text
    assert "load for request_id: r0, group: 0, rank: 0, blocks: 38," in caplog.text


@each_kind
@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize(("async_scheduling", "step_tokens"), [(False, 1024), (True, 100)])
def test_a_repeated_prompt_and_a_next_turn_hit_to_their_last_boundary(
    start, align, use_layerwise, async_scheduling, step_tokens
):
    options = {"async_scheduling": async_scheduling, "chunk": step_tokens}
    first = start(**options).answer(PROMPT, 230)
    options["use_layerwise"] = use_layerwise
    assert start(**options).answer(PROMPT).cached_tokens == align(len(PROMPT))
    second = start(**options).answer(first.tokens + prompt(30, seed=1), 40)
    assert second.cached_tokens == align(len(first.tokens) - 1)
    third = start(**options).answer(second.tokens + prompt(30, seed=2))
    assert third.cached_tokens == align(len(second.tokens) - 1)


@each_kind
def test_a_handoff_reaches_the_prompts_last_boundary(start, store, align):
    def engine(role):
        return start(kv_transfer=ucm(store, chunk_tokens=CHUNK) | {"kv_role": role})

    named = engine("kv_producer").answer(PROMPT).params
    assert engine("kv_consumer").answer(PROMPT, 3, params=named).cached_tokens == align(len(PROMPT))


@pytest.mark.parametrize("kind", ["dense", "sliding window", "window only"])
def test_a_prompt_that_diverges_inside_a_chunk_hits_the_chunks_before_it(start):
    start().answer(PROMPT)
    other = PROMPT[: 2 * CHUNK - 1] + prompt(40, seed=1)
    assert start().answer(other).cached_tokens == CHUNK
    assert start().answer(other).cached_tokens == len(other) // BLOCK * BLOCK


@each_kind
@pytest.mark.parametrize("store_pipeline", ["Posix", "Cache|Posix"])
def test_a_load_goes_on_from_a_local_hit_inside_a_chunk(start, caplog, align, store_pipeline):
    start().answer(PROMPT)
    engine = start(prefix_caching=True, store_pipeline=store_pipeline)
    engine.answer(PROMPT[: 2 * CHUNK + 2 * BLOCK + 1])
    assert engine.answer(PROMPT).cached_tokens == align(len(PROMPT))
    # The memory tier now has a part of the last chunk, and the whole of it is needed.
    assert engine.scheduler.reset_prefix_cache()
    assert engine.answer(PROMPT).cached_tokens == align(len(PROMPT))
    assert "fell short" not in caplog.text


@each_kind
def test_a_request_that_resumed_from_an_unsaved_local_hit_leaves_a_hit(start, align):
    engine = start(prefix_caching=True)
    engine.answer(PROMPT[: 2 * CHUNK + 1], params={"ucm_save": False})
    engine.answer(PROMPT)
    assert start().answer(PROMPT).cached_tokens == align(len(PROMPT))


@each_kind
def test_the_memory_tier_alone_serves_tails(start, align):
    engine = start(store_pipeline="Cache")
    first = engine.answer(PROMPT, 60)
    assert engine.scheduler.reset_prefix_cache()
    assert engine.answer([*first.tokens, 1, 2]).cached_tokens == align(len(first.tokens) - 1)


@pytest.mark.parametrize("fault", [flip_a_byte, lambda path: path.unlink()])
@pytest.mark.parametrize("shard", [0, 1])
def test_a_bad_chunk_costs_the_tokens_from_it_on_and_is_saved_again(start, store, fault, shard):
    start(ranks=2).answer(PROMPT)
    fault(chunk_file(store, PROMPT[: 2 * CHUNK], shard=shard))
    assert start(ranks=2).answer(PROMPT).computed_tokens == len(PROMPT) - CHUNK
    assert start(ranks=2).answer(PROMPT).computed_tokens == 5


def test_the_oracle_fails_on_a_zeroed_tail(start, store):
    start().answer(PROMPT)
    forge_zeroed_kv(chunk_file(store, PROMPT[:-5]))
    with pytest.raises(WrongKV, match=f"token {2 * CHUNK}"):
        start().answer(PROMPT)


def test_servers_share_only_if_their_chunks_are_equal(start):
    start().answer(PROMPT)
    assert start(chunk_tokens=CHUNK + BLOCK - 1).answer(PROMPT).cached_tokens == 38 * BLOCK
    assert start(chunk_tokens=2 * CHUNK).answer(PROMPT).cached_tokens == 0


@each_kind
@pytest.mark.parametrize("new_tokens", [2 * BLOCK, CHUNK])
def test_a_prefix_that_only_memory_has_is_saved_again(start, store, align, new_tokens):
    engine = start(prefix_caching=True)
    engine.answer(PROMPT)
    for path in block_files(store):
        path.unlink()
    longer = PROMPT + prompt(new_tokens, seed=1)
    engine.add(longer)
    engine.await_lookups()
    engine.drain()
    assert start().answer(longer).cached_tokens == align(len(longer))


@pytest.mark.parametrize("kind", ["window only"])
def test_a_fuller_chunk_replaces_a_window_that_a_resumed_request_saved(start):
    engine = start(prefix_caching=True)
    engine.answer(PROMPT[: CHUNK + 2 * BLOCK + 1], params={"ucm_save": False})
    engine.answer(PROMPT[: CHUNK + 3 * BLOCK + 1])
    # The first chunk has only the two blocks that the second request's window reached back to.
    other = PROMPT[:CHUNK] + prompt(5, seed=1)
    assert [start().answer(other).computed_tokens for _ in range(2)] == [len(other), 5]
