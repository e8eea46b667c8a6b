"""What both engines must do with a store that a server of the last release is writing.

`launch(env, **settings)` gives a server that is not yet started, and `reset(server)` empties the
engine's own caches. No server here has a memory tier, so every hit comes from a file.
"""

from typing import NamedTuple

from tests.cpu_engines.models import Answer, prompt, reference
from tests.scenarios.asking import BLOCK, NEW_TOKENS, hit, three_blocks
from tests.waiting import until

FILES_ONLY = {"store_pipeline": "Posix", "lookup_timeout_ms": 10_000}
STORED = 3 * BLOCK
# A short convolution's state affects only the next few tokens, so a wrong one shows only if the
# next turn is short.
TURN = [7, 9]


class Request(NamedTuple):
    """A prompt's seed, the request's other fields, and the model whose answer is expected."""

    seed: int
    fields: dict
    like: object


def files_in(store, top):
    return {path for path in (store / top).rglob("*") if path.is_file()}


def save(server, reset, tokens, **fields):
    """Has a server store `tokens`, and returns its answer to the next turn once that hits."""
    assert server.ask(tokens, 1, **fields)[2] < len(tokens)
    answers = []

    def hits_in_full():
        reset(server)
        *answer, stored = server.ask(tokens + TURN, NEW_TOKENS, **fields)
        answers.append(Answer(*answer))
        return stored >= len(tokens)

    until(hits_in_full)
    return answers[-1]


def hits_in_full_after_an_upgrade(launch, reset, last_release, store, requests, **settings):
    """Every request that the last release has stored hits on today's, with the same answer."""
    with launch(last_release, **FILES_ONLY | settings) as old:
        answers = [save(old, reset, prompt(STORED, each.seed), **each.fields) for each in requests]
    assert [path.name for path in store.iterdir()] == ["ucm-adapt-v1"]
    written = files_in(store, "ucm-adapt-v1")

    with launch({}, **FILES_ONLY) as new:
        for request, old_answer in zip(requests, answers, strict=True):
            tokens = prompt(STORED, request.seed) + TURN
            if request.fields:
                assert new.ask(tokens[:-1], 1)[2] == 0, "a plain request must not get this KV"
            *answer, stored = new.ask(tokens, NEW_TOKENS, **request.fields)
            assert stored >= STORED
            assert Answer(*answer).matches(old_answer)
            assert Answer(*answer).matches(reference(request.like, tokens, NEW_TOKENS))
    assert files_in(store, "ucm-adapt-v1") == written


def old_and_new_share_a_directory(launch, reset, last_release, store, model):
    """The new server reads what the old one stores at any time, and not the reverse."""
    before, salted, after, only_new = map(three_blocks, range(4))
    with launch(last_release, **FILES_ONLY) as old:
        save(old, reset, before[:STORED])
        save(old, reset, salted[:STORED], cache_salt="a")
        written = files_in(store, "ucm-adapt-v1")
        with launch({}, **FILES_ONLY) as new:
            assert hit(new, model, before) == STORED
            assert [hit(new, model, salted, cache_salt=salt) for salt in "ba"] == [0, STORED]

            # A conversation that began on the old server goes on in format 2.
            longer = before[:STORED] + prompt(2 * BLOCK, seed=9)
            assert save(new, reset, longer).matches(reference(model, longer + TURN, NEW_TOKENS))
            save(new, reset, only_new[:STORED])
            assert files_in(store, "ucm-adapt-v1") == written

            save(old, reset, after[:STORED])
            assert hit(new, model, after) == STORED
        reset(old)
        assert [hit(old, model, tokens) for tokens in (before, only_new)] == [STORED, 0]
