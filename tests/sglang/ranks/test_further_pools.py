"""Pipeline stages and decode servers, with the pools that flagship models have beside their KV."""

import pytest

from tests.block_files import block_files, forge_zeroed_kv, group_of, shard_of
from tests.cpu_engines.models import Answer, prompt
from tests.sglang.pools.restarts import ask, assert_nothing_failed, assert_same, restoring, start
from tests.sglang.ranks.disaggregated import RADIX_CACHE, Pair
from tests.sglang.ranks.launches import STAGES
from ucm_adapt.compat.matrix import flag

__test__ = flag("sglang", "splits_keep_window_locks")
pytestmark = pytest.mark.full

KV, SECOND_POOL = 0, 2


@pytest.mark.parametrize("kind", ["deepseek v3.2", "gpt-oss"], ids=["indexer", "window"])
def test_each_pool_of_each_stage_counts(model_of, store, kind):
    with start(model_of(kind), store, *STAGES, page=64) as server:
        uncached = ask(server)
    with start(model_of(kind), store, *STAGES, page=64) as server:
        assert_same(ask(server), uncached, 576)
        for place in [(KV, 0), (KV, 1), (SECOND_POOL, 0), (SECOND_POOL, 1)]:
            with restoring(store):
                for path in block_files(store):
                    if (group_of(path), shard_of(path)) == place:
                        forge_zeroed_kv(path)
                reply = ask(server)
            assert (reply.answer.matches(uncached.answer), reply.stored) == (False, 576), place
        assert_nothing_failed(server)


def test_the_next_turn_hits_an_answers_indexer_keys(model_of, store):
    flags = ("--attention-backend", "intel_amx", "--page-size", 64)
    with Pair(model_of("deepseek v3.2"), store, RADIX_CACHE, *flags, prefetch_threshold=64) as pair:

        def answer_to(tokens, count, **fields):
            *answer, loaded = pair.ask(tokens, count, **fields)
            pair.flush()
            return Answer(*answer), loaded

        turn = prompt(300) + answer_to(prompt(300), 30)[0].tokens + prompt(10, 1)
        uncached, _ = answer_to(turn, 4, extra_key="ucm:bypass")
        with restoring(store):
            answer, loaded = answer_to(turn, 4)
        assert (answer.matches(uncached), loaded) == (True, 320)
        for path in block_files(store):
            if group_of(path) == SECOND_POOL:
                forge_zeroed_kv(path)
        answer, loaded = answer_to(turn, 4)
        assert (answer.matches(uncached), loaded) == (False, 320)
