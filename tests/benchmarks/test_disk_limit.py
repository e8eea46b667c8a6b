"""fio counts as the disk's limit only while no store beats it."""

import pytest

from benchmarks.store import disk, fio
from benchmarks.store.drivers import HELPED_PEER, PEERS

STORES = ("Posix", *PEERS, HELPED_PEER)


def beside_fio(**changed):
    speeds = dict.fromkeys(STORES, 1.9) | dict(zip(fio.MODES, (1, 2, 1.5), strict=True)) | changed
    return [row for row in disk.speed_rows("Dump", speeds) if row.baseline.startswith("fio")]


def test_the_limit_is_fios_best_mode():
    ours, check = beside_fio()
    assert (ours.reference, ours.cells()[-1], check.cells()[-1]) == (2, "yes", "yes")


@pytest.mark.parametrize("store", STORES)
def test_a_limit_that_any_store_beats_meets_no_target(store):
    ours, check = beside_fio(**{store: 2.1})
    assert "no limit" in ours.baseline
    assert (ours.cells()[-1], check.cells()[-1]) == ("", "**no**")
