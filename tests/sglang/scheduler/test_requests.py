"""What a request may ask for, and what a running server may go through. All share one server."""

import json
import urllib.error

import pytest

from tests.block_files import block_files
from tests.cpu_engines.adapters import make_adapter
from tests.cpu_engines.models import prompt
from tests.cpu_engines.sglang_server import stored_tokens
from tests.scenarios.asking import BLOCK, ask, hit, save, three_blocks
from tests.sglang.launching import serve
from tests.waiting import until
from ucm_adapt.compat.matrix import flag

pytestmark = pytest.mark.full

ONE_TOKEN = {"temperature": 0, "max_new_tokens": 1}
NOT_SAVED = {"kv_transfer_params": {"ucm_save": False}}
LOADED_IF_NOT_SAVED = 3 * BLOCK if flag("sglang", "can_skip_radix_insert") else 0


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("requests") / "store"
    store.mkdir()
    return store


@pytest.fixture(scope="module")
def running(model, store):
    adapter = make_adapter(store.with_name("adapter"), model, 0)
    template = store.with_name("chat.jinja")
    template.write_text("{{ messages[0].content }}")
    flags = (
        *("--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"one={adapter}"),
        *("--enable-return-hidden-states", "--enable-streaming-session"),
        *("--chunked-prefill-size", 2 * BLOCK, "--chat-template", template),
    )
    with serve(model, store, *flags) as server:
        yield server


@pytest.fixture
def server(running, store):
    """The module's running server, with its own cache and the store emptied."""
    running.flush()
    prune(store)
    return running


def prune(store):
    for path in block_files(store):
        path.unlink()


def send(server, route="/generate", **body):
    with server.post(route, body) as stream:
        return json.load(stream)


def saved(server, store):
    """Returns the number of stored pages, after a flush has waited for every save to end."""
    server.flush()
    return len(block_files(store))


def test_an_unknown_key_earns_a_warning(server, model, store):
    """This test comes first, because warnings are throttled and an earlier one would hide ours."""
    hit(server, model, three_blocks(0), kv_transfer_params={"ucm_safe": False})
    assert saved(server, store) == 0
    assert "kv_transfer_params has the unknown key 'ucm_safe'" in server.log


@pytest.mark.parametrize(
    "params",
    [
        {"ucm_save": False},
        {"ucm_save": "no", "ucm_load": False},
        {"lmcache.skip_save": True},
        {"max_offload_tokens": 0},
        {"max_offload_tokens": BLOCK},
        [{"ucm_save": False}],
    ],
)
def test_a_request_that_opts_out_is_not_saved(server, model, store, params):
    hit(server, model, three_blocks(0), kv_transfer_params=params)
    assert saved(server, store) == 0
    hit(server, model, three_blocks(0))
    assert saved(server, store) == 3, "the same request is saved without the opt-out"


@pytest.mark.parametrize("params", [None, {}, {"ucm_save": True}, {"max_offload_tokens": 1000}])
def test_a_request_that_does_not_opt_out_is_saved(server, model, store, params):
    hit(server, model, three_blocks(1), **NOT_SAVED)
    hit(server, model, three_blocks(0), kv_transfer_params=params)
    assert saved(server, store) == 3


PROMPTS = [three_blocks(0), three_blocks(1)]
SCORED = {"query": three_blocks(0), "items": [[5], [6]], "label_token_ids": [1, 2]}
ROUTES = [
    ("/generate", {"input_ids": PROMPTS, "sampling_params": ONE_TOKEN}, 6),
    ("/generate", {"input_ids": PROMPTS[0], "sampling_params": ONE_TOKEN, "stream": True}, 3),
    ("/v1/completions", {"model": "m", "prompt": PROMPTS, "max_tokens": 1, "n": 2}, 6),
    ("/v1/completions", {"model": "m", "prompt": PROMPTS[0], "max_tokens": 1, "stream": True}, 3),
    (
        "/v1/chat/completions",
        {
            "model": "m",
            "messages": [{"role": "user", "content": "t1"}],
            "input_ids": PROMPTS[0],
            "max_tokens": 1,
        },
        3,
    ),
    ("/v1/score", {"model": "m", **SCORED}, 3),
]


@pytest.mark.parametrize(("route", "body", "files"), ROUTES)
def test_every_route_takes_an_opt_out(server, store, route, body, files):
    for params, expected in [(NOT_SAVED, 0), ({}, files)]:
        with server.post(route, body | params) as stream:
            stream.read()
        assert saved(server, store) == expected


def test_each_opt_out_can_stand_alone(server, model, store):
    no_load = {"kv_transfer_params": {"ucm_load": False}}
    save(server, model, store, three_blocks(0), **no_load)
    server.flush()
    assert hit(server, model, three_blocks(0), **no_load) == 0
    server.flush()
    assert hit(server, model, three_blocks(0) + prompt(300), **NOT_SAVED) == LOADED_IF_NOT_SAVED
    assert saved(server, store) == 3


def test_a_prompts_own_outputs_are_whole_when_it_is_stored(server, store):
    body = {"input_ids": three_blocks(0), "sampling_params": ONE_TOKEN}
    asked = {
        "hidden_states": {"return_hidden_states": True},
        "input_token_logprobs": {"return_logprob": True, "logprob_start_len": 0},
    }
    for output, fields in asked.items():
        prune(store)
        cold = send(server, **body, **fields)["meta_info"]
        assert saved(server, store) == 3
        assert cold[output]
        assert send(server, **body, **fields)["meta_info"][output] == cold[output]
        server.flush()
    assert stored_tokens(send(server, **body)["meta_info"]) == 3 * BLOCK


def test_a_streaming_session_saves_no_kv_of_another_adapter(server, model):
    from sglang.srt.managers.io_struct import SessionParams

    session = send(server, "/open_session", capacity_of_str_len=10_000, streaming=True)
    # Only with this option, which older releases lack, does a later turn enter SGLang's tree.
    sharing = {"share_history": True} if hasattr(SessionParams, "share_history") else {}
    history = []
    for seed, adapter in enumerate([None, "one", None]):
        turn = prompt(2 * BLOCK, seed)
        answer = send(
            server,
            input_ids=turn,
            sampling_params=ONE_TOKEN | {"max_new_tokens": 2},  # or no prompt enters the tree
            lora_path=adapter,
            session_params={"id": session, **sharing},
        )
        history += turn + answer["output_ids"]
    server.command("/close_session", session_id=session)
    server.flush()
    assert ask(server, model, history) == (True, 2 * BLOCK)


def test_a_session_saves_nothing_of_a_turn_that_opted_out(server, store):
    session, previous = send(server, "/open_session", capacity_of_str_len=10_000), None
    for seed, params in enumerate([NOT_SAVED, {}]):
        fields = {"input_ids": three_blocks(seed), "sampling_params": ONE_TOKEN, **params}
        answer = send(server, **fields, session_params={"id": session, "rid": previous})
        previous = answer["meta_info"]["id"]
    assert answer["meta_info"]["prompt_tokens"] > 6 * BLOCK
    server.command("/close_session", session_id=session)
    assert saved(server, store) == 0


def set_write_policy(server, policy):
    def is_accepted():
        """SGLang refuses the change while it has any request or transfer under way."""
        fields = {"hicache_storage_backend": "ucm", "hicache_write_policy": policy}
        try:
            server.command("/hicache/storage-backend", "PUT", **fields)
        except urllib.error.HTTPError:
            return False
        return True

    until(is_accepted)


def test_under_write_back_single_pages_continue_a_prompts_chunks(server, model, store):
    """A node is then saved before its ancestors are in the host pool, so it forms no chunk."""
    start = three_blocks(0)
    longer = start + prompt(2 * BLOCK, 1)
    chunks = save(server, model, store, start, cache_salt="a")
    server.flush()
    set_write_policy(server, "write_back")
    try:
        assert hit(server, model, longer, cache_salt="a") == 3 * BLOCK
        for seed in range(2, 8):  # these prompts overflow the device's pool
            send(server, input_ids=prompt(7 * BLOCK, seed), sampling_params=ONE_TOKEN)
        server.flush()
        tagged = {path for path in block_files(store) if path.suffix == chunks[0].suffix}
        assert len(tagged.difference(chunks)) == 2
        assert hit(server, model, longer, cache_salt="b") == 0
        assert hit(server, model, longer, cache_salt="a") == 5 * BLOCK
    finally:
        server.flush()
        set_write_policy(server, "write_through")


def test_reset_weights_save_nothing(server, store):
    """This test comes last, because the server bypasses the store from here on."""
    server.command("/weights_checker", action="reset_tensors")
    send(server, input_ids=three_blocks(0), sampling_params=ONE_TOKEN)
    assert saved(server, store) == 0
