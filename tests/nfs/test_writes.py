"""Direct and buffered I/O, and mounts that take no writes."""

import shutil
import time

import pytest

from tests.nfs import cluster
from tests.nfs.hosts import Prompt, finished
from tests.waiting import until
from ucm_adapt.store import Outcome, State, Use

MODES = pytest.mark.parametrize("mode", ["direct", "buffered"])


@MODES
def test_every_byte_moves_in_the_mode_that_is_configured(host, mode, caplog):
    # Each chunk is larger than one RPC, and its parts are not whole pages.
    prompt = Prompt(2, parts=(50_000, 30_002))
    writer, reader = (host(io_direct=mode == "direct") for _ in range(2))
    writer.save(prompt)
    reader.load(prompt)
    for each, kind in ((writer, f"{mode} writes"), (reader, f"{mode} reads")):
        moved = each.client.bytes_moved()
        assert sum(moved.values()) == moved[kind] >= len(prompt.kv)
        each.store.finished()  # This logs the store's warnings.
    assert not caplog.records


@MODES
def test_a_truncated_chunk_is_damaged_and_is_saved_again(host, directory, mode):
    prompt, reader = Prompt(1), host(io_direct=mode == "direct")
    host().save(prompt)
    (file,) = prompt.files(directory)
    file.write_bytes(file.read_bytes()[:5000])
    task = finished(reader.start_load(prompt, bytearray(len(prompt.kv))))
    assert task.counts() == {Outcome.DAMAGED: prompt.blocks}
    reader.save(prompt)
    reader.load(prompt)


class TestAFullExport:
    @pytest.fixture
    def export(self, server):
        with cluster.export(megabytes=16) as path:
            yield path

    @MODES
    def test_saves_fail_with_the_cause_until_there_is_room(self, host, directory, mode):
        stored, lost = Prompt(1), Prompt(1, seed=1, parts=(65536,))
        writer = host(io_direct=mode == "direct")
        writer.save(stored)
        ballast = directory / "ballast"
        ballast.write_bytes(bytes(shutil.disk_usage(directory).free - (48 << 10)))

        task = finished(writer.start_save(lost))
        assert task.counts() == {Outcome.FAILED: lost.blocks}
        assert "No space left on device" in task.error()
        assert writer.store.health().state is State.FAILING
        assert "No space left on device" in writer.store.health().detail
        files = {path for path in directory.rglob("*") if path.is_file()}
        assert files == {ballast, *stored.files(directory)}
        writer.load(stored)

        ballast.unlink()
        writer.save(lost)
        host().load(lost)
        assert writer.store.health().state is State.OK


def test_a_read_only_mount_serves_hits_without_a_warning(host, caplog):
    prompt, reader = Prompt(2), host(f"ro,{cluster.RECOMMENDED}")
    host().save(prompt, use=Use(time.time_ns() - 3600 * 10**9))
    assert reader.find(prompt) == prompt.blocks
    reader.load(prompt)
    until(lambda: reader.faults.calls("touch") >= len(prompt.objects))
    reader.store.finished()  # This logs the store's warnings.
    assert (reader.store.health().state, caplog.messages) == (State.OK, [])
