"""No KV is loaded or saved under hashes that stand for other weights."""

import pytest

from tests.unit.vllm.planner.engine import BLOCK, prompt
from ucm_adapt.vllm.planner.inputs import LoraAdapter
from ucm_adapt.vllm.planner.planner import Match

TOKENS = prompt(6)
LORA = LoraAdapter(id=7, name="poet", source="vLLM's request")


def test_a_lora_request_waits_until_every_rank_has_hashed_the_adapter(start):
    engine = start(ranks=2)
    engine.add("r", TOKENS, adapter=LORA)
    assert engine.plan().adapters_to_hash == [LORA.source]
    engine.report(adapters=[(0, LORA.id, b"rank 0")])
    assert engine.ask("r") is None
    engine.report(adapters=[(1, LORA.id, b"rank 1")])
    assert engine.ask("r") == Match()


def test_a_request_whose_adapter_cannot_be_read_bypasses_the_cache(start):
    engine = start()
    engine.add("r", TOKENS, adapter=LORA)
    engine.report(adapters=[(0, LORA.id, b"")])
    assert engine.admit("r") == Match()
    engine.step("r", 0, len(TOKENS))
    engine.planner.on_finished("r", len(TOKENS))
    assert not engine.plan().saves


@pytest.mark.parametrize(("digest", "hit"), [(b"first", 6 * BLOCK), (b"second", 0)])
def test_a_waiting_request_follows_its_adapters_weights(start, digest, hit):
    engine = start()
    engine.report(adapters=[(0, LORA.id, b"first")])
    engine.write(engine.prefill("earlier", TOKENS, adapter=LORA).saves)
    engine.add("r", TOKENS, adapter=LORA)
    engine.report(adapters=[(0, LORA.id, digest)])
    assert engine.ask("r").tokens == hit


@pytest.mark.parametrize(("local_hit", "is_saved"), [(0, True), (BLOCK, False)])
def test_a_local_hit_under_a_name_that_has_had_two_weights_is_not_saved(start, local_hit, is_saved):
    engine = start()
    engine.planner.lora_keys.note_use(LORA)
    engine.report(adapters=[(0, LORA.id, b"first"), (0, LORA.id, b"second")])
    engine.add("r", TOKENS, adapter=LORA)
    engine.admit("r", local_hit)
    engine.step("r", local_hit, len(TOKENS))
    assert bool(engine.step("r", len(TOKENS), len(TOKENS) + 1).saves) is is_saved


def test_in_a_new_namespace_a_waiting_request_starts_over_and_a_running_one_bypasses(start):
    engine, other = start(), prompt(6, first_token=999)
    engine.store(TOKENS, range(6))
    engine.add("waiting", TOKENS)
    engine.add("running", other)
    engine.admit("running")
    engine.step("running", 0, len(other))

    engine.planner.move_to(b"new" + bytes(13))
    plan = engine.step("running", len(other), len(other) + 1)
    assert plan.namespace.startswith(b"new") and plan.clear_cache and not plan.saves
    engine.planner.on_finished("running", len(other) + 1)
    assert not engine.plan().saves
    assert engine.admit("waiting").tokens == 0
    engine.step("waiting", 0, len(TOKENS))
    assert engine.step("waiting", len(TOKENS), len(TOKENS) + 1).saves


def test_a_reset_cancels_the_saves_and_forgets_the_memory_tier(start):
    engine, other = start(), prompt(6, first_token=999)
    (save,) = engine.prefill("r", TOKENS).saves
    engine.put_in_memory(other, range(6))
    engine.planner.reset()
    plan = engine.plan()
    assert plan.cancelled_saves == [save.id] and plan.clear_cache
    engine.add("later", other)
    assert engine.ask("later").tokens == 0


def test_the_weights_are_checked_again_only_in_a_step_that_has_work(start):
    engine = start()
    engine.planner.recheck_weights()
    assert not engine.plan().recheck_weights  # the engine may be asleep
    assert engine.planner.build_plan({"r": 1}).recheck_weights
    assert not engine.planner.build_plan({"r": 1}).recheck_weights


def test_a_save_that_was_planned_for_the_old_weights_is_not_sent_to_the_new_namespace(start):
    """A hash is the same in every namespace, so that KV would hit there."""
    engine = start(ranks=2)
    engine.add("r", TOKENS)
    engine.admit("r")
    engine.step("r", 0, len(TOKENS))
    engine.planner.on_finished("r", len(TOKENS))
    engine.planner.move_to(bytes([2]) * 16)
    plan = engine.plan()
    assert not plan.saves and not plan.cancelled_saves
    assert not engine.pool.pins and not engine.planner.saves.has_pending
