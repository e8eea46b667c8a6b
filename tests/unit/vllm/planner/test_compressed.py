"""What is saved of a model with compressed KV or rings, at the sizes of DeepSeek V4 Pro."""

import itertools

import pytest

from tests.unit.vllm.planner.engine import BLOCK, full, prompt, saved_chunks
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.options import PlannerOptions

STEP = 8192


def window(index, block_tokens, tokens, kind=GroupKind.SLIDING_WINDOW):
    return Group(index, block_tokens, kind, skipped_tokens=lambda n: n - tokens + 1)


# Each of vLLM's groups, with the bytes of a block. Of the 61 layers, 30 compress 4 tokens into an
# entry and have an indexer, and 31 compress 128.
BLOCK_BYTES = {
    Group(0, 256, is_compressed=True): 30 * 64 * (584 + 132) + 31 * 2 * 584,
    window(1, 64, 128): 31 * 64 * 584,
    window(2, 64, 128): 30 * 64 * 584,
    window(3, 4, 8): 30 * 4 * (2048 + 512) * 4,
    window(4, 8, 128): 31 * 8 * 1024 * 4,
}


@pytest.fixture
def deepseek(start):
    return start(*BLOCK_BYTES, chunk_tokens=256, pool_blocks=20_000)


def prefill(engine, request_id, tokens):
    """Computes what a prompt's hit leaves, and writes what is saved. Returns the plans."""
    engine.add(request_id, tokens)
    hit, plans = engine.admit(request_id).tokens, []
    for step in itertools.pairwise([*range(hit, len(tokens), STEP), len(tokens), len(tokens) + 1]):
        plans.append(engine.step(request_id, *step))
        engine.write(plans[-1].saves)
    return plans


def hit_of(engine, tokens):
    engine.add("probe", tokens)
    hit = engine.ask("probe").tokens
    engine.planner.on_finished("probe", 0)
    return hit


def test_the_windows_of_a_long_prompt_take_about_as_much_as_its_compressed_kv(deepseek):
    plans = prefill(deepseek, "r", list(range(128 * 1024 + 5)))
    chunks = [saved_chunks(*plans, group=group.index) for group in BLOCK_BYTES]
    compressed, *windows = (
        size * sum(end - first for first, end in saved)
        for size, saved in zip(BLOCK_BYTES.values(), chunks, strict=True)
    )
    assert list(map(len, chunks)) == [512, 32, 32, 32, 32]
    assert (compressed // 10**6, sum(windows) // 10**6) == (722, 744)


def test_a_prompt_hits_to_its_last_block(deepseek):
    tokens = list(range(10_000))
    prefill(deepseek, "r", tokens)
    assert hit_of(deepseek, tokens) == 39 * 256


def test_the_second_question_about_a_document_saves_the_windows_at_its_end(deepseek):
    first, second, third = ([*range(7000), *[question] * 1000] for question in range(3))
    prefill(deepseek, "first", first)
    assert hit_of(deepseek, second) == 4096
    prefill(deepseek, "second", second)
    assert hit_of(deepseek, third) == 27 * 256


def test_an_answer_pins_only_the_windows_of_its_last_boundaries(deepseek):
    prefill(deepseek, "r", list(range(300)))
    most_pins = 0
    for at in range(301, 1100):
        plan = deepseek.step("r", at, at + 1)
        assert not saved_chunks(plan, group=3)
        deepseek.write(plan.saves)
        most_pins = max(most_pins, deepseek.pool.pins.total())
    blocks_of_windows = 2 + 2 + 2 + 16
    assert most_pins <= 2 * blocks_of_windows

    deepseek.planner.on_finished("r", 1100)
    deepseek.write(deepseek.plan().saves)
    assert hit_of(deepseek, deepseek.tokens["r"]) == 1024
    assert not deepseek.pool.pins


def test_a_long_prompt_needs_the_small_blocks_of_only_the_steps_in_flight(deepseek):
    options = PlannerOptions(scheduled_tokens=2 * STEP)
    assert 6656 < options.blocks_for(deepseek.groups, 128 * 1024) < 7300


@pytest.mark.parametrize(
    "unstored",
    [Group(0, 8, GroupKind.RING, ()), window(0, 8, 32, GroupKind.REPLAYED_WINDOW)],
    ids=["ring", "replayed window"],
)
def test_a_hit_leaves_out_a_group_that_is_not_stored_and_ends_on_a_boundary(start, unstored):
    engine, tokens = start(unstored, full(1)), prompt(4)
    plan = engine.prefill("first", tokens)
    assert {save.run.group for save in plan.saves} == {1}
    engine.write(plan.saves)

    engine.add("second", tokens[: 4 * BLOCK])
    assert engine.admit("second").tokens == 3 * BLOCK
    (load,) = engine.plan().loads
    assert [run.group for run in load.runs] == [1] and load.all_or_nothing
