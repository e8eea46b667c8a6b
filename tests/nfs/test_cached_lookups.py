"""Each client remembers what it has looked up, including the names that it did not find."""

import time

import pytest

from tests.nfs import cluster
from tests.nfs.hosts import Prompt, finished
from ucm_adapt.store import Outcome, Use

# The default is `lookupcache=all`. The long `actimeo` keeps a slow run from outliving the cache.
REMEMBERS_MISSES = "actimeo=3600"
PROMPT = Prompt(4)


def make_directories(prompt, directory, unknown):
    """Creates the directories on the way to each chunk, as far as the level that is `unknown`."""
    depth = {"chunk": 0, "fan": 1, "namespace": 2, "top": 3}[unknown]
    for file in prompt.files(directory):
        for parent in reversed(file.relative_to(directory).parents[depth:]):
            (directory / parent).mkdir(exist_ok=True)
            (directory / parent).chmod(0o777)
    # The next change to a directory must fall in a later tick of the server's clock.
    time.sleep(0.05)


LEVELS = pytest.mark.parametrize("unknown", ["chunk", "fan", "namespace", "top"])


def test_a_client_loads_what_another_has_saved(host):
    writer, reader = host(), host()
    writer.save(PROMPT)
    assert reader.find(PROMPT) == PROMPT.blocks
    reader.load(PROMPT)
    assert reader.client.calls()["READ"] >= len(PROMPT.objects)
    assert writer.client.calls()["READ"] == 0


@LEVELS
def test_only_a_fresh_lookup_gets_past_a_remembered_miss(host, directory, unknown):
    make_directories(PROMPT, directory, unknown)
    writer, reader = host(), host(REMEMBERS_MISSES)
    assert not any(file.exists() for file in PROMPT.files(reader.client.path))
    writer.save(PROMPT)
    assert reader.find(PROMPT) == 0
    assert reader.find(PROMPT, fresh=True) == PROMPT.blocks
    reader.load(PROMPT)


@LEVELS
def test_with_the_recommended_option_no_miss_is_remembered(host, directory, unknown):
    make_directories(PROMPT, directory, unknown)
    writer, reader = host(), host(f"{cluster.RECOMMENDED},{REMEMBERS_MISSES}")
    assert reader.find(PROMPT) == 0
    writer.save(PROMPT)
    assert reader.find(PROMPT) == PROMPT.blocks


@LEVELS
def test_a_client_saves_into_a_directory_that_it_remembers_as_missing(host, directory, unknown):
    make_directories(PROMPT, directory, unknown)
    first, second = host(), host(REMEMBERS_MISSES)
    assert not any(file.exists() for file in PROMPT.files(second.client.path))
    first.save(PROMPT)
    other_shard = Prompt(4, shard=1)
    second.save(other_shard)
    first.load(other_shard)


def test_a_chunk_that_is_remembered_after_its_eviction_fails_one_load_and_is_saved_again(host):
    evictor, reader = host(), host(f"{cluster.RECOMMENDED},{REMEMBERS_MISSES}")
    evictor.save(PROMPT)
    reader.load(PROMPT)
    for file in PROMPT.files(evictor.client.path):
        file.unlink()
    cluster.close_cached_files()
    task = finished(reader.start_load(PROMPT, bytearray(len(PROMPT.kv))))
    assert task.counts() == {Outcome.MISSING: PROMPT.blocks}
    assert reader.find(PROMPT) == 0
    assert reader.errors() == 0
    reader.save(PROMPT)
    evictor.load(PROMPT)


def test_a_save_does_not_believe_in_a_chunk_that_another_client_has_evicted(host):
    evictor, writer = host(), host(f"{cluster.RECOMMENDED},{REMEMBERS_MISSES}")
    use = Use.now()
    writer.save(PROMPT, use=use)
    assert writer.find(PROMPT) == PROMPT.blocks
    for file in PROMPT.files(evictor.client.path):
        file.unlink()
    cluster.close_cached_files()
    writer.save(PROMPT, use=use)
    evictor.load(PROMPT)


class TestWithinOneTickOfTheServersClock:
    """A client notices a change to a directory by its time, which two changes can share.

    A Linux server's file times usually advance every 1 to 10 ms, which can be enough for a chunk's
    write. To make that race certain, the tick here is a second, and the guest's clock is set back.
    """

    @pytest.fixture
    def export(self, server):
        with cluster.export(megabytes=16, whole_seconds=True) as path:
            yield path

    @pytest.mark.parametrize("options", [cluster.RECOMMENDED, REMEMBERS_MISSES])
    def test_a_fresh_lookup_finds_a_chunk_that_it_missed_unless_on_plain_nfs_3(
        self, host, directory, version, options
    ):
        prompt, writer, reader = Prompt(1), host(), host(options)
        fan = prompt.files(directory)[0].parent
        saving = writer.hold("rename", lambda: writer.start_save(prompt))
        assert reader.find(prompt, fresh=True) == 0
        tick = fan.stat().st_ctime
        time.clock_settime(time.CLOCK_REALTIME, tick + 0.05)
        writer.faults.heal()
        assert finished(saving).prefix() == prompt.blocks
        assert fan.stat().st_ctime == tick

        # NFS 4 has a counter of changes. On NFS 3 the miss lasts until the directory's next change.
        if (version, options) == ("3", REMEMBERS_MISSES):
            assert reader.find(prompt, fresh=True) == 0
            time.clock_settime(time.CLOCK_REALTIME, tick + 2)
            writer.save(Prompt(1, shard=1))
        assert reader.find(prompt, fresh=True) == prompt.blocks
