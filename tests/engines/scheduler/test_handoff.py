"""A producer hands KV to a consumer through the store, and a request can limit loads and saves."""

import errno

import pytest

from tests.block_files import block_files, files_of
from tests.engines.support.handoff import FOR_EVER, is_kept_waiting, prefill_unwritten
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt

pytestmark = pytest.mark.usefixtures("patched")

PROMPT = prompt(6 * BLOCK + 5)


@pytest.fixture
def in_role(start, store):
    def in_role(role, ranks=1, async_scheduling=False, prefix_caching=None, **settings):
        config = ucm(store, **{"handoff_timeout_ms": FOR_EVER} | settings) | {"kv_role": role}
        options = {"async_scheduling": async_scheduling, "prefix_caching": prefix_caching}
        return start(kv_transfer=config, ranks=ranks, **options)

    return in_role


@pytest.mark.parametrize("kind", ["dense", "gated delta", "sliding window", "mixed"])
@pytest.mark.parametrize("rest", [0, 1, 5])
@pytest.mark.parametrize(("ranks", "async_scheduling"), [(1, False), (2, True)])
def test_the_consumer_waits_and_computes_no_more_than_the_last_block(
    in_role, template, store, rest, ranks, async_scheduling
):
    tokens = prompt(6 * template.block_size + rest)
    producer = in_role("kv_producer", ranks, async_scheduling)
    consumer = in_role("kv_consumer", ranks, async_scheduling)
    job = consumer.add(tokens, 40, params=prefill_unwritten(producer, tokens))
    other = consumer.add(prompt(5, seed=1), 8)
    consumer.run_until(other.request.is_finished)
    assert is_kept_waiting(consumer, job)

    producer.heal()
    producer.drain()
    stored = block_files(store)
    consumer.drain()
    assert len(tokens) - job.cached_tokens <= template.block_size
    assert block_files(store) == stored and job.params is None


def test_the_last_block_alone_does_not_end_the_wait(in_role, store):
    params = in_role("kv_producer").answer(PROMPT).params
    middle, *_, last = files_of(store, PROMPT, BLOCK)[2:]
    assert params == {"ucm_last_block": last.parents[1].name + last.name[32:64]}
    aside = middle.rename(store / "aside")
    consumer = in_role("kv_consumer")
    job = consumer.add(PROMPT, params=params)
    assert is_kept_waiting(consumer, job)
    aside.rename(middle)
    consumer.drain()
    assert job.cached_tokens == 6 * BLOCK


def test_at_the_deadline_the_consumer_loads_what_has_come(in_role, store, caplog):
    params = in_role("kv_producer").answer(PROMPT).params
    files_of(store, PROMPT, BLOCK)[4].unlink()
    consumer = in_role("kv_consumer", handoff_timeout_ms=50)
    assert consumer.answer(PROMPT, params=params).cached_tokens == 4 * BLOCK
    assert "64 of 96 tokens came within handoff_timeout_ms" in caplog.text


def test_a_request_can_be_aborted_while_it_waits(in_role):
    consumer = in_role("kv_consumer")
    job = consumer.add(PROMPT, params=prefill_unwritten(in_role("kv_producer"), PROMPT))
    assert is_kept_waiting(consumer, job)
    consumer.abort(job)
    consumer.drain()


def test_nothing_is_waited_for_when_the_consumers_storage_fails(in_role):
    params = in_role("kv_producer").answer(PROMPT).params
    consumer = in_role("kv_consumer")
    consumer.lookup_faults.inject("stat", error=errno.EIO)
    assert consumer.answer(PROMPT, params=params).cached_tokens == 0


def test_nothing_is_named_while_the_producers_saves_fail(in_role):
    producer = in_role("kv_producer")
    producer.ranks[0].faults.inject("write", error=errno.ENOSPC)
    producer.answer(prompt(2 * BLOCK, seed=1))
    assert producer.answer(PROMPT).params is None
    producer.heal()
    producer.answer(prompt(2 * BLOCK, seed=2))
    assert producer.answer(prompt(2 * BLOCK, seed=3)).params


def test_a_block_that_the_producer_has_only_in_memory_is_stored_again(in_role, store):
    producer = in_role("kv_producer")
    producer.answer(PROMPT)
    files_of(store, PROMPT, BLOCK)[0].unlink()
    params = producer.answer(PROMPT).params
    assert in_role("kv_consumer").answer(PROMPT, params=params).cached_tokens == 6 * BLOCK


@pytest.mark.parametrize("kind", ["gated delta", "sliding window", "mixed"])
@pytest.mark.parametrize("rest", [0, 5])
def test_what_only_the_producers_engine_has_is_stored_again(in_role, template, store, rest):
    tokens = prompt(6 * template.block_size + rest)
    producer = in_role("kv_producer", prefix_caching=True)
    producer.answer(tokens)
    for path in block_files(store):
        path.unlink()
    again = producer.answer(tokens)
    assert again.cached_tokens > 0
    job = in_role("kv_consumer").answer(tokens, params=again.params)
    assert len(tokens) - job.cached_tokens <= template.block_size


def test_a_role_without_a_shared_tier_is_warned_about(in_role, caplog):
    assert in_role("kv_producer", store_pipeline="Cache").answer(PROMPT).params is None
    assert "a kv_producer can hand nothing over" in caplog.text


def test_another_namespaces_block_is_not_waited_for(in_role, caplog):
    params = in_role("kv_producer", cache_namespace="other").answer(PROMPT).params
    assert in_role("kv_consumer").answer(PROMPT, params=params).cached_tokens == 0
    assert "compare the namespaces" in caplog.text


def test_a_block_that_another_connector_brings_is_not_waited_for(in_role):
    params = prefill_unwritten(in_role("kv_producer"), PROMPT) | {"do_remote_prefill": True}
    assert in_role("kv_consumer").answer(PROMPT, params=params).cached_tokens == 0


def test_a_server_in_both_roles_names_a_block_only_when_asked(start, two_children):
    engine = start(kv_transfer=two_children)
    assert engine.answer(PROMPT).params is None
    assert list(engine.answer(PROMPT, params={"do_remote_decode": True}).params) == [
        "ucm_last_block"
    ]


@pytest.mark.parametrize("no", [False, "false", 0])
def test_a_request_can_opt_out_of_saving_or_of_loading(start, store, no):
    engine = start()
    engine.answer(PROMPT[: 2 * BLOCK])
    assert engine.answer(PROMPT, 300, params={"ucm_save": no}).cached_tokens == 2 * BLOCK
    assert len(block_files(store)) == 2
    assert engine.answer(PROMPT, params={"ucm_load": no, "ucm_save": True}).cached_tokens == 0
    assert len(block_files(store)) == 6


@pytest.mark.parametrize(
    ("params", "blocks"),
    [
        ({"ucm_safe": False}, 0),
        ({"lmcache.skip_save": True}, 0),
        ({"max_offload_tokens": 0}, 0),
        ({"max_offload_tokens": 3 * BLOCK - 1}, 2),
        ({"max_offload_tokens": 7 * BLOCK}, 7),
        (dict.fromkeys(map(str, range(1000))), 0),
    ],
)
def test_other_products_opt_outs_and_a_misspelt_one_limit_what_is_saved(
    start, store, params, blocks
):
    start().answer(PROMPT, 3 * BLOCK, params=params)
    assert len(block_files(store)) == blocks


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("kind", ["sliding window", "gated delta"])
def test_the_part_that_a_request_lets_us_save_can_hit(start, template):
    alignment = template.block_size
    tokens = prompt(6 * alignment + 5)
    start().answer(tokens, params={"max_offload_tokens": 2 * alignment + 1})
    assert start().answer(tokens).cached_tokens == 2 * alignment


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("kind", "limit", "blocks"),
    [("dense", 0, 1), ("dense", 3 * BLOCK - 1, 3), ("dense", 5 * BLOCK, 6), ("window only", 40, 1)],
)
def test_a_request_loads_no_more_than_it_allows_after_the_local_hit(start, limit, blocks):
    start().answer(PROMPT)
    engine = start(prefix_caching=True)
    engine.answer(PROMPT[: BLOCK + 1])
    assert engine.answer(PROMPT, params={"max_load_tokens": limit}).cached_tokens == blocks * BLOCK


@pytest.mark.parametrize(
    ("params", "warning"),
    [
        ({"ucm_last_block": "../../etc/passwd"}, "is not a block's hash"),
        ({"ucm_last_block": ["a" * 64]}, "is not a block's hash"),
        ({"ucm_last_block": "a" * 64 + "\n"}, "is not a block's hash"),
        ({"ucm_last_block": "a" * 64}, "no such block"),
        ({"ucm_sav\n" * 1000: False}, r"unknown key 'ucm_sav\n"),
    ],
)
def test_an_invalid_parameter_costs_one_short_warning(in_role, caplog, params, warning):
    engine = in_role("kv_both")
    engine.answer(PROMPT)
    caplog.clear()
    assert engine.answer(PROMPT, params=params).cached_tokens == 6 * BLOCK
    (line,) = {r.getMessage() for r in caplog.records if r.levelname == "WARNING"}
    assert warning in line and len(line) < 200
