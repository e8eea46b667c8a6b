"""What both adapters count and log for a finished store task."""

import errno

import pytest

from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.metrics.accounting import record_load, record_save
from ucm_adapt.store import Faults, Memory, Outcome, Partition, Store, StoreConfig

BLOCK_BYTES = 4096
HASHES = [bytes([block]) * 32 for block in range(3)]
PARTITION = Partition(bytes(16), 0, 0)


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def transfer(tmp_path, faults):
    """A function that runs a "dump" or a "load" of the first few blocks, and returns its task."""
    memory = Memory.from_buffer(bytearray(len(HASHES) * BLOCK_BYTES), [BLOCK_BYTES])
    with Store(StoreConfig([tmp_path], store_pipeline="Posix"), faults=faults) as store:

        def transfer(kind, blocks):
            task = getattr(store, kind)(PARTITION, HASHES[:blocks], memory, range(blocks))
            task.wait()
            return task

        yield transfer


def test_a_load_counts_only_the_blocks_that_arrived(transfer):
    transfer("dump", 2)
    metrics = Metrics()
    summary = record_load(metrics, transfer("load", 3), BLOCK_BYTES, seconds=0.002)
    assert metrics.take()["counts"] == {catalogue.LOAD_BLOCKS: 2, catalogue.LOAD_BYTES: 8192}
    assert str(summary) == "blocks: 2, bytes: 8192, time: 2.00 ms"
    assert summary.describe_failures() == "1 missing"
    assert summary.describe_failures(totals={Outcome.MISSING: 5}) == "1 missing (5 so far)"
    assert summary.describe_failures(ignored=[Outcome.MISSING]) == ""


def test_a_save_counts_the_blocks_that_failed_as_dropped(transfer, faults):
    faults.inject("write", error=errno.EIO)
    metrics = Metrics()
    summary = record_save(metrics, transfer("dump", 3), BLOCK_BYTES)
    assert metrics.take()["counts"] == {catalogue.DROPPED_BLOCKS: 3}
    assert summary.error
