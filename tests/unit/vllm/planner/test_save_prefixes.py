"""When storage is behind, what it gets of each prompt has no gap."""

import pytest

from tests.unit.vllm.planner.engine import BLOCK, prompt, saved_ids
from ucm_adapt.metrics import catalogue
from ucm_adapt.vllm.planner.rates import write_backlog

TOKENS = prompt(8)


def saves_of(engine, request_id, blocks, tokens=TOKENS, **params):
    """Computes two blocks in each step. Returns a save for each two of the first `blocks`."""
    engine.add(request_id, tokens, **params)
    engine.admit(request_id)
    steps = range(0, (blocks + 1) * BLOCK, 2 * BLOCK)
    return [save for at in steps for save in engine.step(request_id, at, at + 2 * BLOCK).saves]


def end(engine, save, stored):
    engine.report(copied=[save.id], saved=[(save.id, stored)])


@pytest.fixture
def fall_behind(monkeypatch):
    """From this call on, storage has time for its oldest save alone."""

    def fall_behind():
        monkeypatch.setattr(write_backlog, "BEHIND_S", 1e-9)
        monkeypatch.setattr(write_backlog, "_HORIZON", 0)

    return fall_behind


@pytest.mark.parametrize("has_memory_tier", [False, True])
def test_the_newest_saves_are_given_up_and_their_requests_write_no_more(
    start, fall_behind, has_memory_tier
):
    engine = start(has_memory_tier=has_memory_tier)
    first, *later = saves_of(engine, "r", 6)
    fall_behind()
    assert sorted(engine.plan().cancelled_saves) == [save.id for save in later]
    for save in later:
        end(engine, save, 0)
    engine.write([first])

    plan = engine.step("r", 8 * BLOCK, len(TOKENS))
    assert [save.is_for_memory for save in plan.saves] == ([True] if has_memory_tier else [])
    assert sorted(engine.pool.pins) == saved_ids(plan)
    assert engine.planner.metrics.take()["counts"][catalogue.DROPPED_BLOCKS] == 2

    # Storage has caught up, so the request's last chance goes on from the stored prefix.
    engine.planner.on_finished("r", len(TOKENS))
    (rest,) = engine.plan().saves
    assert not rest.is_for_memory and rest.run.block_ids == engine.pool.ids("r", range(2, 8))


@pytest.mark.parametrize(("timeout", "is_cut"), [(1e-9, True), (3600, False)])
def test_a_save_that_expired_takes_the_later_ones_with_it_but_an_error_does_not(
    start, timeout, is_cut
):
    engine = start(transfer_timeout=timeout)
    first, second = saves_of(engine, "r", 4)
    (unrelated,) = saves_of(engine, "other", 2, prompt(8, first_token=999))
    (relying,) = saves_of(engine, "same prefix", 6)
    end(engine, first, 1)
    assert engine.plan().cancelled_saves == ([second.id, relying.id] if is_cut else [])
    assert unrelated.id < relying.id


def test_what_a_decode_server_waits_for_is_written_regardless(start, fall_behind):
    engine = start(names_last_block=True)
    fall_behind()
    saves = saves_of(engine, "r", 6, do_remote_decode=True)
    assert [save.is_for_memory for save in saves] == [False] * 3
    assert not engine.plan().cancelled_saves
