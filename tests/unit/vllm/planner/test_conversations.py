"""Seeded conversations, checked against a record of which blocks each saved chunk has."""

import random

import pytest

from tests.unit.vllm.planner.engine import BLOCK, full, state, window

SHAPES = {
    "full": lambda: [full()],
    "narrow window": lambda: [full(), window(1, 3)],
    "wide window": lambda: [full(), window(1, 9)],
    "window only": lambda: [window(0, 5)],
    "state": lambda: [full(), state(1)],
    "all three": lambda: [full(), window(1, 3), state(2)],
}


class Server:
    """Runs one request at a time, writes its saves, and checks that its load can be served."""

    def __init__(self, engine, choose):
        self._engine, self._choose = engine, choose
        self._stored = {}  # the positions of the blocks, by group and hash

    def answer(self, request_id, prompt):
        """Returns how many tokens were loaded, and all of the request's tokens."""
        engine = self._engine
        engine.add(request_id, prompt)
        loaded = computed = engine.admit(request_id).tokens
        for load in engine.plan().loads:
            for run in load.runs:
                for name, span in zip(run.hashes, run.spans, strict=True):
                    assert set(span) <= self._stored[run.group, name]
            engine.report(loaded=[(request_id, {})])
        tokens, end = engine.tokens[request_id], len(prompt) + self._choose.randrange(90)
        while computed < end:
            start = computed
            computed = min(start + self._choose.choice([16, 48, 500]), len(tokens))
            if computed == len(tokens):
                tokens.append(self._choose.randrange(1 << 30))
            self._write(engine.step(request_id, start, computed))
        engine.planner.on_finished(request_id, end)
        self._write(engine.plan())
        assert not engine.pool.pins
        return loaded, tokens

    def _write(self, plan):
        for run in (save.run for save in plan.saves):
            assert len(set(run.block_ids)) == len(run.block_ids)
            for name, span in zip(run.hashes, run.spans, strict=True):
                self._stored.setdefault((run.group, name), set()).update(span)
        self._engine.write(plan.saves)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("lookahead", [0, 2])
def test_repeats_and_next_turns_hit_to_their_last_block(start, shape, lookahead):
    choose = random.Random(f"{shape} {lookahead}")
    engine = start(*SHAPES[shape](), chunk_tokens=4 * BLOCK, lookahead=lookahead)
    server, groups, earlier = Server(engine, choose), engine.groups, [([], [])]
    for number in range(20):
        length = choose.choice([BLOCK, 4 * BLOCK, choose.randrange(1, 200)])
        new = [choose.randrange(1 << 30) for _ in range(length)]
        old_prompt, old_tokens = choose.choice(earlier)
        repeat = min(groups.longest_hit(len(old_prompt), lookahead), len(old_prompt) - 1)
        prompt, least = choose.choice(
            [
                (old_prompt or new, repeat),
                (old_tokens + new, groups.align_down(len(old_tokens) - 1 - lookahead)),
                (old_tokens[: choose.randint(0, len(old_tokens))] + new, 0),
            ]
        )
        loaded, tokens = server.answer(f"r{number}", prompt)
        assert loaded >= least
        earlier.append((prompt, tokens))
