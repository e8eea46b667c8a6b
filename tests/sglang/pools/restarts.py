"""Restarts a server on its store, and shows that the hit depends on each of its pools."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.block_files import block_files, forge_zeroed_kv, group_of
from tests.cpu_engines.models import Answer, prompt
from tests.cpu_engines.sglang_server import models_but
from tests.sglang.launching import UNPATCHED, dynamic, serve, serve_with

PROMPT = prompt(600)
NEW_TOKENS = 6
# This is the name of the tests' own backend, which can read every kind of pool.
_STAND_IN = ("--attention-backend", "intel_amx")


class Reply(NamedTuple):
    answer: Answer
    stored: int  # the tokens that came from the store
    proposals: list[str]  # of the draft, if there is one


def start(model, store, *flags, page=16, patched=True, architectures=(), env=(), **options):
    """Returns a server with chunks of the default size. `architectures` are those of its draft."""
    flags = (*_STAND_IN, "--page-size", page, *flags)
    (own,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    env = {"SGLANG_DISABLED_MODEL_ARCHS": models_but(own, *architectures), **dict(env)}
    if patched:
        return serve(model, store, *flags, chunk_tokens=None, env=env, **options)
    line = (*flags, *dynamic(storage_backends=store))
    return serve_with(model, store.parent, *line, env=UNPATCHED | env, **options)


def ask(server, tokens=PROMPT, **fields):
    """Sends a prompt, and then empties SGLang's own caches, which waits for its saves."""
    logged = len(server.log)
    *answer, stored = server.ask(tokens, NEW_TOKENS, **fields)
    server.flush()
    proposals = re.findall(r"the draft proposes \[.*?]", server.log[logged:])
    return Reply(Answer(*answer), stored, proposals)


def assert_same(reply, uncached, stored):
    assert uncached.stored == 0
    assert reply.stored == stored, f"{reply.stored} tokens came from the store"
    assert reply.answer.matches(uncached.answer), (reply, uncached)
    assert reply.proposals == uncached.proposals, (reply, uncached)


def assert_nothing_failed(server):
    """The backend reports an error as a miss, and only its log tells the two apart."""
    assert not re.findall(r"\[ucm-adapt].*(Traceback|fell short)", server.log), server.log


@contextmanager
def restoring(store):
    """Undoes all that happens to the store's files in this span."""
    copy = shutil.copytree(store, store.with_name("copy"))
    yield
    for path in block_files(store):
        path.unlink()
    shutil.copytree(copy, store, dirs_exist_ok=True)
    shutil.rmtree(copy)


def files_of_group(store, group):
    return [path for path in block_files(store) if group_of(path) == group]


def ask_with_zeros(server, store, group, parts=None):
    """Asks for the prompt with valid files of zeros in the place of one pool's."""
    with restoring(store):
        for path in files_of_group(store, group):
            forge_zeroed_kv(path, parts)
        return ask(server)


def check_restart(launch, store, hit, groups, draft_groups=(), markers=()):
    """`launch()` gives a server, which has to hit `hit` tokens of a prompt that another computed.

    Zeros in one of the cache `groups` have to change the answer, and in one of the `draft_groups`
    only the draft's proposals. The groups in `markers` have no bytes of the model's.
    """
    with launch() as server:
        uncached = ask(server)
    assert set(map(group_of, block_files(store))) == {*groups, *draft_groups, *markers}
    with launch() as server:
        assert_same(ask(server), uncached, hit)
        for group in (*groups, *draft_groups):
            reply = ask_with_zeros(server, store, group)
            assert reply.stored == hit
            assert reply.answer.matches(uncached.answer) == (group in draft_groups), group
            assert group in groups or reply.proposals != uncached.proposals
        assert_nothing_failed(server)
