"""Models whose sliding-window layers have a pool of their own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.block_files import flip_a_byte, shard_of
from tests.cpu_engines.models import Answer, prompt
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
from ucm_adapt.compat.matrix import flag, installed_release, load

__test__ = flag("sglang", "splits_keep_window_locks")

KV, WINDOW = 0, 2
full = pytest.mark.full
# Older releases cannot read the tiny Gemma's two sizes of head, as transformers saves them.
IS_NEWEST = str(installed_release("sglang")) == str(load()["sglang"].tested[-1])


@pytest.mark.parametrize(
    ("kind", "page", "patched", "hit"),
    [
        ("gpt-oss", 1, True, 599),
        *[pytest.param("gemma 4 text", 16, True, 592, marks=full)] * IS_NEWEST,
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
    """By default that is where an answer or a prefill step ended, which here is inside a chunk."""
    env = {"SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": frees_early}
    flags = ("--chunked-prefill-size", 200)
    with start(model_of("gpt-oss"), store, *flags, page=1, env=env) as server:
        turn = PROMPT + ask(server).answer.tokens + prompt(300, 1)
        for number, (tokens, hit) in enumerate(
            [
                (turn, len(PROMPT) + NEW_TOKENS - 1),
                (turn[:820] + prompt(20, 2), 805),
                (PROMPT[:520] + prompt(20, 3), inside_prompt),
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


@full
@pytest.mark.parametrize(("policy", "shared"), [("write_through", 48), ("write_back", 0)])
def test_windows_are_right_though_nodes_are_split_and_evicted_while_they_wait(
    model_of, store, policy, shared
):
    """Together, these prompts overflow SGLang's pools.

    With `write_back` only evicted pages are saved, one by one, and a shared start is not evicted.
    """
    prompts = [PROMPT[: shared * seed] + prompt(600 - shared * seed, seed) for seed in range(1, 11)]
    flags = ("--max-total-tokens", 2048, "--hicache-ratio", 2, "--chunked-prefill-size", 208)
    with start(model_of("gpt-oss"), store, *flags, "--hicache-write-policy", policy) as server:
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda tokens: server.ask(tokens, NEW_TOKENS), prompts))
        server.flush()
        replies = [ask(server, tokens) for tokens in prompts]
        assert_nothing_failed(server)
    for reply, (*answer, _) in zip(replies, answers, strict=True):
        assert reply.answer.matches(Answer(*answer))
    assert sum(reply.stored > 0 for reply in replies) >= 3
