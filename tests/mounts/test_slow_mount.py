"""Requests go on while a mount is slow or hangs. `nox -s bench -- mount` measures the delays."""

import math

import pytest

from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from tests.mounts.fuse_mount import Mount
from ucm_adapt.store import State

PROMPT = prompt(6 * BLOCK + 5)


@pytest.fixture
def mount(start, store, tmp_path):
    start().answer(PROMPT)
    with Mount(store, tmp_path / "mount") as mount:
        yield mount


def test_a_slow_mount_still_hits_and_saves_while_others_decode(start, mount):
    engine = start(kv_transfer=ucm(mount.point, io_direct=True))
    mount.delay(0.05)
    waiting, other = engine.add(PROMPT), engine.add(prompt(BLOCK - 12, seed=1), 20)
    engine.run_until(other.request.is_finished)
    assert not waiting.computed_tokens
    engine.drain()
    assert waiting.cached_tokens == 6 * BLOCK
    assert start().answer(other.tokens).cached_tokens == BLOCK


@pytest.mark.parametrize("caught", ["looking up", "loading"])
def test_a_hung_mount_costs_hits_until_it_comes_back(start, mount, caught):
    health = {"health_check_interval_s": 0.05, "health_check_timeout_s": 1, "initial_cooldown_s": 0}
    settings = {"store_health": health, "lookup_timeout_ms": 1000, "store_pipeline": "Posix"}
    engine = start(kv_transfer=ucm(mount.point, **settings))
    stores = [engine.scheduler.connector._store, engine.ranks[0].connector._store]
    if caught == "looking up":
        mount.delay(math.inf)
    waiting = engine.add(PROMPT)
    engine.await_lookups()
    mount.delay(math.inf)
    other = engine.add(prompt(5, seed=1), 8)
    engine.drain()
    assert (waiting.cached_tokens, len(other.tokens)) == (0, 13)

    mount.delay(0)
    engine.run_until(lambda: all(store.health().state is State.OK for store in stores))
    assert engine.answer(PROMPT).cached_tokens == 6 * BLOCK
