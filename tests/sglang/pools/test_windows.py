"""Models whose sliding-window layers have a pool of their own."""

import pytest

from tests.block_files import flip_a_byte, shard_of
from tests.cpu_engines.models import prompt
from tests.sglang.pools.restarts import (
    NEW_TOKENS,
    PROMPT,
    ask,
    assert_nothing_failed,
    assert_same,
    check_restart,
    files_of_group,
    start,
)
from ucm_adapt.compat.matrix import flag

__test__ = flag("sglang", "splits_keep_window_locks")

KV, WINDOW = 0, 2
full = pytest.mark.full


@pytest.mark.parametrize(
    ("kind", "page", "patched", "hit"),
    [
        ("gpt-oss", 1, True, 599),
        pytest.param("gemma 4 text", 16, True, 592, marks=full),
        pytest.param("gpt-oss", 16, False, 592, marks=full),
    ],
)
def test_a_restart_hits(model_of, store, kind, page, patched, hit):
    def launch():
        return start(model_of(kind), store, page=page, patched=patched)

    check_restart(launch, store, hit, [KV, WINDOW])


@full
@pytest.mark.parametrize(("frees_early", "inside_prompt"), [("1", 400), ("0", 512)])
def test_a_hit_ends_wherever_sglang_still_had_the_window(
    model_of, store, frees_early, inside_prompt
):
    """By default that is where an answer or a prefill step ended. Here no step ends with a chunk."""
    env = {"SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": frees_early}
    flags = ("--chunked-prefill-size", 200)
    with start(model_of("gpt-oss"), store, *flags, page=1, env=env) as server:
        turn = PROMPT + ask(server).answer.tokens + prompt(300, 1)
        for number, (tokens, hit) in enumerate(
            [
                (turn, len(PROMPT) + NEW_TOKENS - 1),
                (turn[:820] + prompt(20, 2), 805),
                (PROMPT[:550] + prompt(20, 3), inside_prompt),
            ]
        ):
            assert_same(ask(server, tokens), ask(server, tokens, cache_salt=str(number)), hit)
        assert_nothing_failed(server)


@full
def test_one_ranks_damaged_window_makes_all_ranks_compute(model_of, store):
    with start(model_of("gpt-oss"), store, ranks=2) as server:
        uncached = ask(server)
        for path in files_of_group(store, WINDOW):
            if shard_of(path) == 1:
                flip_a_byte(path)
        assert_same(ask(server), uncached, 0)
        assert "a load fell short" in server.log
        assert_same(ask(server), uncached, 592)
