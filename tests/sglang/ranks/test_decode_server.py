"""What a decode server saves of an answer, the chat's next turn hits on the prefill server."""

import pytest

from tests.block_files import block_files, chunk_file, flip_a_byte, forge_zeroed_kv
from tests.cpu_engines.adapters import make_adapter, merged
from tests.cpu_engines.models import Answer, prompt, reference
from tests.scenarios.asking import ask, hit
from tests.sglang.ranks.disaggregated import OFFLOAD, RADIX_CACHE, Pair
from tests.waiting import until

PAGE, CHUNK = 16, 64
SIZES = {"chunk_tokens": CHUNK, "prefetch_threshold": PAGE}
# The prompt ends inside its third chunk. The answer fills that, and leaves a tail of one page.
PROMPT_TOKENS, ANSWER_TOKENS, TURN_HIT = 150, 62, 208


def next_turn(pair, model, seed, **fields):
    """Has the pair answer a new prompt. Returns the next turn's, which only the store knows of."""
    tokens = prompt(PROMPT_TOKENS, seed)
    *answer, loaded = pair.ask(tokens, ANSWER_TOKENS, **fields)
    assert loaded == 0
    assert Answer(*answer).matches(reference(model, tokens, ANSWER_TOKENS))
    pair.flush()
    return tokens + answer[0] + prompt(10, seed)


def await_file(store, tokens):
    until(chunk_file(store, tokens).exists)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("disaggregated")


@pytest.fixture(scope="module")
def adapted(model, directory):
    return merged(directory / "merged", model, make_adapter(directory / "adapter", model, 0))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(OFFLOAD, id="offload"),
        pytest.param(RADIX_CACHE, id="radix cache", marks=pytest.mark.full),
    ],
)
def served(request, model, directory, adapted, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    lora = ("--enable-lora", "--lora-backend", "torch_native", "--lora-paths")
    flags = ("--page-size", PAGE, *lora, f"one={directory / 'adapter'}")
    with Pair(model, store, request.param, *flags, **SIZES) as pair:
        yield pair, store


def test_the_next_turn_hits_the_answer_and_needs_its_kv(served, model):
    pair, store = served
    turn = next_turn(pair, model, 0)
    await_file(store, turn[:TURN_HIT])
    assert hit(pair, model, turn) == TURN_HIT
    pair.flush()
    forge_zeroed_kv(chunk_file(store, turn[: 3 * CHUNK]))
    assert ask(pair, model, turn) == (False, TURN_HIT)


def test_a_damaged_file_fails_no_request(served, model):
    """A decode server that loaded would have told the prefill server not to send that KV."""
    pair, store = served
    turn = next_turn(pair, model, 1)
    flip_a_byte(chunk_file(store, turn[: 2 * CHUNK]))
    assert hit(pair, model, turn) == CHUNK
    assert pair.decode.transferred("load") == (0, 0)


@pytest.mark.parametrize(
    ("seed", "fields"),
    [(2, {"cache_salt": "a"}), (3, {"extra_key": "a"}), (4, {"lora_path": "one"})],
)
def test_an_answer_is_keyed_as_its_prompt_is(served, model, adapted, seed, fields):
    pair, _ = served
    answering = adapted if "lora_path" in fields else model
    turn = next_turn(pair, answering, seed, **fields)
    assert hit(pair, model, turn) == 0
    assert hit(pair, answering, turn, **fields) == TURN_HIT


@pytest.mark.parametrize(
    ("seed", "fields"),
    [(5, {"kv_transfer_params": {"ucm_save": False}}), (6, {"extra_key": "ucm:bypass"})],
)
def test_an_answer_that_opts_out_is_not_saved(served, model, seed, fields):
    pair, store = served
    pair.flush()
    before = block_files(store)
    next_turn(pair, model, seed, **fields)
    await_file(store, next_turn(pair, model, seed + 10)[:TURN_HIT])
    assert len(block_files(store)) == len(before) + 5, "three chunks and two tails of the second"
