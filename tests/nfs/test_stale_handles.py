"""One client removes or replaces what another has looked up, or is reading."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.nfs import cluster
from tests.nfs.hosts import Prompt, finished
from tests.waiting import until
from ucm_adapt.store import Outcome, State

PROMPT = Prompt(1)


def evict(other):
    (file,) = PROMPT.files(other.client.path)
    file.unlink()
    cluster.close_cached_files()


def replace(other):
    (file,) = PROMPT.files(other.client.path)
    os.rename(shutil.copy(file, file.with_name("copy")), file)
    cluster.close_cached_files()


def prune(other):
    shutil.rmtree(other.client.path / PROMPT.files(Path())[0].parts[0])
    cluster.close_cached_files()


def test_nfs_3_reports_a_stale_handle_for_a_file_that_has_gone_and_nfs_4_reads_on(host, version):
    """The other tests depend on this, and would pass without meeting a stale handle."""
    reader, other = host(), host()
    other.save(PROMPT)
    with PROMPT.files(reader.client.path)[0].open("rb", buffering=0) as file:
        evict(other)
        if version == "3":
            with pytest.raises(OSError) as raised:
                file.read(1)
            assert raised.value.errno == errno.ESTALE
        else:
            assert file.read(1)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "buffered"])
@pytest.mark.parametrize("change", [evict, replace, prune])
def test_a_chunk_that_goes_during_its_read_is_a_miss_or_is_whole(host, version, change, direct):
    reader, other = host(io_direct=direct), host()
    other.save(PROMPT)
    into = bytearray(len(PROMPT.kv))
    task = reader.hold("read", lambda: reader.start_load(PROMPT, into))
    change(other)
    reader.faults.heal()
    # An NFS 4 server keeps a file for as long as a client has it open.
    expected = Outcome.MISSING if version == "3" else Outcome.OK
    assert finished(task).counts() == {expected: PROMPT.blocks}, task.error()
    assert expected is Outcome.MISSING or into == PROMPT.kv
    assert (reader.errors(), reader.store.health().state) == (0, State.OK)
    if change is replace:
        reader.load(PROMPT)


def test_a_chunk_that_was_replaced_after_its_lookup_loads(host):
    reader, other = host(), host()
    other.save(PROMPT)
    reader.load(PROMPT)
    replace(other)
    reader.load(PROMPT)


def test_a_client_saves_again_after_another_has_pruned_its_directories(host):
    writer, other = host(), host()
    writer.save(PROMPT)
    prune(other)
    other_shard = Prompt(1, shard=1)
    writer.save(other_shard)
    other.load(other_shard)
    assert writer.errors() == 0


def test_two_clients_that_save_one_chunk_at_once_leave_one_whole_file(host, directory):
    writers = [host(), host()]
    tasks = [each.hold("rename", lambda each=each: each.start_save(PROMPT)) for each in writers]
    for each in writers:
        each.faults.heal()
    assert [finished(task).prefix() for task in tasks] == [PROMPT.blocks] * 2
    for each in writers:
        each.load(PROMPT)
    assert [path for path in directory.rglob("*") if path.is_file()] == PROMPT.files(directory)


def test_a_chunk_that_its_reader_evicts_leaves_no_hidden_file(host, directory):
    """A client renames a file to `.nfsXXXX` if it is removed while open, and removes that later."""
    reader = host()
    reader.save(PROMPT)
    task = reader.hold("read", lambda: reader.start_load(PROMPT, bytearray(len(PROMPT.kv))))
    evict(reader)
    assert list(directory.rglob(".nfs*"))
    reader.faults.heal()
    assert finished(task).prefix() == PROMPT.blocks
    until(lambda: not list(directory.rglob(".nfs*")))
