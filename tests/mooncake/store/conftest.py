"""Each test gets a cluster of its own, which the test starts, and a way to open stores on it."""

import contextlib

import pytest

from tests.mooncake.cluster import Cluster
from tests.waiting import until
from ucm_adapt.config import read_mapping
from ucm_adapt.store import State, Store


@pytest.fixture
def master_flags():
    """Extra flags for the master, which a test sets by parametrizing this fixture."""
    return {}


@pytest.fixture
def cluster(tmp_path, master_flags):
    with Cluster(tmp_path, **master_flags) as cluster:
        yield cluster


@pytest.fixture
def open_store(cluster, tmp_path):
    """Opens a store that lends nothing unless told to, and waits until it is healthy."""

    def open_store(pipeline="Mooncake", *, healthy=True, **settings):
        settings = {"global_segment_size_gb": 0, "io_buffer_mb": 8, **settings}
        settings |= {"store_pipeline": pipeline, "master_server_address": cluster.address}
        if pipeline.endswith("Posix"):
            settings["storage_backends"] = str(tmp_path)
        if pipeline.startswith("Cache"):
            settings["cache_buffer_capacity_gb"] = 0.01
        store = stores.enter_context(Store(read_mapping(settings).store))
        until(lambda: not healthy or store.health().state is State.OK)
        return store

    with contextlib.ExitStack() as stores:
        yield open_store


@pytest.fixture(autouse=True)
def our_log(caplog):
    from ucm_adapt.log import logger

    caplog.set_level("INFO", logger.name)
    logger.propagate = True
