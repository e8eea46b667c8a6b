"""Two users of one group share a store, as docs/operations.md describes."""

import multiprocessing
import os
import stat
import time

import pytest

from tests.nfs.hosts import Host, Prompt
from tests.waiting import until
from ucm_adapt.store import Use

GROUP, ALICE, BOB = 3000, 3001, 3002
PROMPT = Prompt(4)
HOUR_AGO = time.time_ns() - 3600 * 10**9


@pytest.fixture
def as_user(mount, directory, caplog):
    """A function that runs `work(host)` in a process of a user, on that user's own client."""
    os.chown(directory, 0, GROUP)
    os.chmod(directory, 0o2770)
    # The mount itself is made by root, whom the server turns into a stranger to the group.
    clients = {ALICE: mount(), BOB: mount()}

    def child(user, work):
        os.setgroups([GROUP])
        os.setgid(user)
        os.setuid(user)
        os.umask(0o077)
        with Host(clients[user]) as host:
            work(host)
            host.store.finished()  # This logs the store's warnings.
            assert (host.errors(), caplog.messages) == (0, [])

    def run(user, work):
        process = multiprocessing.get_context("fork").Process(target=child, args=(user, work))
        process.start()
        process.join()
        assert process.exitcode == 0

    return run


def times(directory):
    return [file.stat().st_mtime_ns for file in PROMPT.files(directory)]


def test_each_user_loads_extends_and_removes_what_the_other_has_saved(as_user, directory):
    other_shard = Prompt(4, shard=1)
    as_user(ALICE, lambda host: host.save(PROMPT))
    as_user(BOB, lambda host: (host.load(PROMPT), host.save(other_shard)))
    as_user(ALICE, lambda host: host.load(other_shard))
    for path in directory.rglob("*"):
        status = path.stat()
        assert stat.S_IMODE(status.st_mode) == (0o2770 if path.is_dir() else 0o660)
        assert status.st_gid == GROUP
    as_user(BOB, lambda host: [file.unlink() for file in PROMPT.files(host.client.path)])


def test_the_owner_sets_times_that_keep_a_prompts_chunks_in_order(as_user, directory):
    as_user(ALICE, lambda host: host.save(PROMPT, use=Use(HOUR_AGO)))
    stored = times(directory)
    assert stored == sorted(set(stored), reverse=True)
    assert all(HOUR_AGO - 61 * 10**9 < each <= HOUR_AGO for each in stored)


def test_a_use_by_another_user_sets_the_present_time(as_user, directory):
    as_user(ALICE, lambda host: host.save(PROMPT, use=Use(HOUR_AGO)))
    started = time.time_ns() - 10**9

    def use(host):
        host.load(PROMPT, use=Use(HOUR_AGO + 1800 * 10**9))
        until(lambda: min(times(directory)) > started)

    as_user(BOB, use)
