"""Chunks at SGLang's default page of one token. All these tests share one server.

The server prefills 200 tokens in a step, so its radix nodes begin and end inside chunks.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.block_files import block_files, forge_zeroed_kv
from tests.cpu_engines.models import prompt
from tests.scenarios.asking import NEW_TOKENS, ask, hit
from tests.sglang.launching import serve
from tests.sglang.stored_layout import assert_describes_the_models_kv
from tests.waiting import until
from ucm_adapt.chain import TokenChain, owner_tag

PROMPT, OTHER = prompt(700), prompt(250, 1)
# The answer's last token has no KV.
ANSWER_END = len(PROMPT) + NEW_TOKENS - 1


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("chunks") / "store"
    store.mkdir()
    return store


@pytest.fixture(scope="module")
def running(model, store):
    # The device's pool holds three prompts, and the host's a little more.
    flags = ("--page-size", 1, "--chunked-prefill-size", 200, "--enable-metrics")
    flags += ("--max-total-tokens", 2200, "--hicache-ratio", 1.5)
    with serve(model, store, *flags, chunk_tokens=None) as server:
        yield server


@pytest.fixture
def server(running, store):
    """The module's running server, with its own cache and the store emptied."""
    running.flush()
    for path in block_files(store):
        path.unlink()
    return running


def save_and_flush(server, tokens, count=NEW_TOKENS, **fields):
    """Sends a prompt, waits for its saves, and returns the prompt with its answer."""
    answer, *_ = server.ask(tokens, count, **fields)
    server.flush()
    return tokens + answer


def files_by_end(store, tokens, salt=None):
    """Returns every stored file by the token of `tokens` at which it ends."""
    chain = TokenChain(tokens, salt)
    ends = {chain.at(end).hex(): end for end in range(1, len(tokens) + 1)}
    return {ends[path.name.split(".")[0]]: path for path in block_files(store)}


def test_a_request_leaves_its_chunks_and_tails_only_where_its_prompt_and_answer_end(server, store):
    before, _ = server.transferred("save")
    history = save_and_flush(server, PROMPT, cache_salt="a")
    files = files_by_end(store, history, "a")
    assert sorted(files) == [256, 512, 688, 700, ANSWER_END]
    assert {path.suffix for path in files.values()} == {f".{owner_tag('a').hex()}"}
    assert server.transferred("save")[0] - before == len(PROMPT) + ANSWER_END - 688


def test_each_chunk_describes_its_bytes(server, model, store):
    save_and_flush(server, PROMPT, 1)
    assert_describes_the_models_kv(block_files(store), model, PROMPT)


def test_a_repeated_prompt_and_a_next_turn_hit_to_the_very_token(server, model):
    history = save_and_flush(server, PROMPT)
    for tokens, expected in [
        (PROMPT, len(PROMPT) - 1),
        (history + OTHER, ANSWER_END),
        (PROMPT + OTHER, len(PROMPT)),
        (PROMPT[:600] + OTHER, 512),
    ]:
        assert hit(server, model, tokens) == expected
        server.flush()


def test_a_load_starts_where_the_local_hit_ends_inside_a_chunk(server, model):
    save_and_flush(server, PROMPT)
    names = ["ucm:ucm_hit_tokens_total", "ucm:load_blocks_total"]
    hit(server, model, PROMPT[:100] + OTHER[:50])
    until(lambda: server.metric(names[1]) == server.transferred("load")[0])
    before = [server.metric(name) for name in names]
    assert hit(server, model, PROMPT) == len(PROMPT) - 1 - 100
    until(lambda: [server.metric(name) - 599 for name in names] == before)


def test_a_chunk_that_begins_in_a_shared_prefix_is_saved_whole(server, model):
    documents = [PROMPT[:300] + prompt(400, seed) for seed in (2, 3)]
    for document in documents:
        server.ask(document, 1)
    server.flush()
    assert hit(server, model, documents[1]) == 699


def test_a_prompt_that_ends_inside_a_cached_one_gets_a_tail_unless_it_opts_out(
    server, model, store
):
    """Such a prompt adds no node to SGLang's tree, and so SGLang has nothing to back up."""
    server.ask(PROMPT, 1)
    until(lambda: len(block_files(store)) == 4)
    server.ask(PROMPT[:600], 1, kv_transfer_params={"ucm_save": False})
    server.ask(PROMPT[:650], 1)
    server.flush()
    assert sorted(files_by_end(store, PROMPT)) == [256, 512, 640, 649, 688, 700]
    assert hit(server, model, PROMPT[:650]) == 649


def test_a_chunk_is_right_though_nodes_are_split_and_evicted_while_it_waits(server, model):
    """Together, these prompts overflow both of SGLang's pools."""
    prompts = [PROMPT[: 37 * seed] + prompt(700 - 37 * seed, seed) for seed in range(1, 11)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tokens: server.ask(tokens, 2), prompts))
    hits = []
    for tokens in prompts:
        server.flush()
        hits.append(hit(server, model, tokens))
    assert hits.count(699) >= 5, "SGLang may have had no room in its host pool for some"


@pytest.mark.parametrize("end", [512, 688, 700])
def test_the_comparison_fails_on_zeroed_kv(server, model, store, end):
    history = save_and_flush(server, PROMPT, 1)
    forge_zeroed_kv(files_by_end(store, history)[end])
    assert ask(server, model, PROMPT) == (False, 699)


def test_small_pages_earn_no_warning_and_the_chunk_is_in_the_namespace(server, store):
    (manifest,) = store.glob("*/*/manifest.json")
    assert json.loads(manifest.read_text())["fields"]["chunk_tokens"] == 256
    assert "pages of 1 tokens" in server.log and "makes storage slow" not in server.log
