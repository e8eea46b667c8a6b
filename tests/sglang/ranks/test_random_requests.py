"""A parallel server's ranks stay in step through shared prefixes, aborts and damaged files."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.block_files import block_files, flip_a_byte, truncate
from tests.cpu_engines.models import Answer, prompt
from tests.scenarios.asking import BLOCK, NEW_TOKENS, hit
from tests.sglang.pools.restarts import start
from tests.sglang.ranks.launches import cases
from ucm_adapt.compat.matrix import flag

ROUNDS = 12
STEMS = [prompt(6 * BLOCK, seed) for seed in range(2)]
# The prefill steps end inside chunks, and SGLang loads a hit of any length.
FLAGS = ("--chunked-prefill-size", 3 * BLOCK)
SETTINGS = {"chunk_tokens": 2 * BLOCK, "prefetch_threshold": BLOCK}
# Without a warm-up, SGLang can call its own route before it listens, and logs that error.
EARLY_CALL = re.compile(r"freeze_gc failed.*?requests\.exceptions\.ConnectionError", re.DOTALL)


def some_prompt(choices):
    shared = choices.choice(STEMS)[: choices.randrange(BLOCK, 6 * BLOCK)]
    return shared + prompt(choices.randrange(1, BLOCK), choices.random())


def abandon(server, tokens, name):
    """Starts a request and aborts it, wherever it has got to."""
    sampling = {"max_new_tokens": 64, "ignore_eos": True}
    body = {"input_ids": tokens, "rid": name, "sampling_params": sampling, "stream": True}
    with server.post("/generate", body) as stream:
        server.command("/abort_request", rid=name)
        stream.read()


def run_rounds(server, store, seed, check):
    """`check(tokens)` asserts that a prompt's answer is right, and returns the tokens it loaded."""
    choices, loaded = random.Random(seed), 0
    with ThreadPoolExecutor(4) as clients:
        for turn in range(ROUNDS):
            aborted = clients.submit(abandon, server, some_prompt(choices), f"aborted{turn}")
            asked = [clients.submit(check, some_prompt(choices)) for _ in range(3)]
            loaded += sum(each.result() for each in asked)
            aborted.result()
            if choices.random() < 0.75:
                server.flush()  # which SGLang refuses for as long as it holds anything
                for path in choices.sample(block_files(store), 2):
                    choices.choice([flip_a_byte, flip_a_byte, truncate, type(path).unlink])(path)
    server.flush()
    assert loaded > ROUNDS * BLOCK
    assert "a load fell short" in server.log
    assert "Traceback" not in EARLY_CALL.sub("", server.log)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("launch", cases("prefill context", "decode context", "stages"))
def test_every_answer_is_right_and_nothing_leaks(launch, seed, model_of, store):
    model = model_of(launch.kind)
    with launch.serve(model, store, *FLAGS, **SETTINGS) as server:
        run_rounds(server, store, seed, lambda tokens: hit(server, model, tokens))


if flag("sglang", "awaits_sidecar_loads"):

    @pytest.mark.full
    def test_a_model_with_an_indexer_answers_as_it_does_uncached(model_of, store):
        def check(tokens):
            *answer, loaded = server.ask(tokens, NEW_TOKENS)
            *uncached, _ = server.ask(tokens, NEW_TOKENS, extra_key="ucm:bypass")
            assert Answer(*answer).matches(Answer(*uncached))
            return loaded

        model = model_of("deepseek v3.2")
        with start(model, store, *FLAGS, page=64, prefetch_threshold=BLOCK) as server:
            run_rounds(server, store, 0, check)
