"""The block that a prefill server names, and how a decode server waits for it."""

from tests.unit.vllm.planner.engine import BLOCK, NAMESPACE, full, prompt, saved_ids, state
from ucm_adapt.metrics import catalogue

TOKENS = prompt(6)


def hand_over(engine, request_id="r", tokens=TOKENS):
    engine.add(request_id, tokens, do_remote_decode=True)
    engine.admit(request_id)
    engine.step(request_id, 0, len(tokens))
    return engine.planner.on_finished(request_id, len(tokens))


def name_of(engine, position):
    return NAMESPACE + engine.hashes(TOKENS)[position][16:]


def missed_handoffs(engine):
    return engine.planner.metrics.take()["counts"].get(catalogue.MISSED_HANDOFFS, 0)


def test_a_producer_names_its_last_whole_block_before_it_is_written(start):
    engine = start(names_last_block=True)
    assert hand_over(engine) == name_of(engine, 5)
    assert engine.plan().saves[0].run.hashes[-1] == engine.hashes(TOKENS)[5]


def test_a_producer_does_not_name_blocks_that_it_dropped(start):
    engine = start(names_last_block=True, pool_blocks=8)
    assert hand_over(engine) == name_of(engine, 3)


def test_a_producer_names_nothing_if_it_has_no_state_to_go_with_it(start):
    engine = start(full(), state(1), names_last_block=True)
    engine.pool.caches_states = False
    assert hand_over(engine) is None


def test_a_producer_names_nothing_while_storage_loses_saves(start):
    engine = start(names_last_block=True)
    hand_over(engine)
    (lost,) = engine.plan().saves
    engine.report(copied=[lost.id], saved=[(lost.id, 0)])
    assert hand_over(engine, "next", prompt(6, first_token=999)) is None


def test_a_producer_saves_what_only_its_own_memory_has(start):
    engine = start(names_last_block=True)
    engine.put_in_memory(TOKENS, range(6))
    hand_over(engine)
    assert len(saved_ids(engine.plan())) == 6


def test_a_consumer_waits_until_every_block_up_to_the_named_one_is_there(start):
    engine = start(handoff_timeout=600)
    engine.store(TOKENS, [0, 1, 3, 4, 5])
    engine.add("r", TOKENS, last_block=name_of(engine, 5))
    assert engine.ask("r") is None
    engine.store(TOKENS, [2])
    assert engine.wait_for_match("r").tokens == 6 * BLOCK
    assert missed_handoffs(engine) == 0


def test_a_consumer_goes_on_with_what_has_come_at_its_deadline(start):
    engine = start(handoff_timeout=0.01)
    engine.store(TOKENS, [0, 1])
    engine.add("r", TOKENS, last_block=name_of(engine, 5))
    assert engine.wait_for_match("r").tokens == 2 * BLOCK
    assert missed_handoffs(engine) == 1


def test_a_consumer_does_not_wait_for_a_block_that_its_prompt_lacks(start):
    engine = start(handoff_timeout=600)
    engine.add("r", TOKENS, last_block=bytes(32))
    assert engine.ask("r").tokens == 0
    assert missed_handoffs(engine) == 1
