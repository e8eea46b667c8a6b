"""Every test runs on NFS 3 and on NFS 4.2, in the guest that `nox -s nfs` boots."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.nfs import cluster
from tests.nfs.hosts import Host

RPC_ROWS = pytest.StashKey()


@pytest.fixture(scope="session")
def server():
    # These tests mount file systems and stop the NFS server, which no real host should suffer.
    if "User Mode Linux" not in Path("/proc/cpuinfo").read_text():
        pytest.exit("tests/nfs runs only inside its guest; use `nox -s nfs`", returncode=2)
    cluster.start_server()


@pytest.fixture(scope="session")
def usual_export(server):
    with cluster.export(megabytes=512) as path:
        yield path


@pytest.fixture
def export(usual_export):
    """The exported file system. A test that needs another kind overrides this fixture."""
    return usual_export


@pytest.fixture(params=["3", "4.2"], ids=lambda version: f"nfs{version}")
def version(request):
    return request.param


@pytest.fixture
def directory(export):
    """The store's directory, as the server sees it. The clients' root is `nobody` there."""
    path = Path(tempfile.mkdtemp(dir=export))
    os.chmod(path, 0o777)
    return path


@pytest.fixture
def mount(directory, version):
    """A function that mounts the store's directory on a new client."""
    with contextlib.ExitStack() as stack:

        def new_client(options=cluster.RECOMMENDED):
            client = cluster.Client(directory, version, options)
            stack.callback(client.unmount)
            return client

        yield new_client


@pytest.fixture
def host(mount):
    """A function that opens a store on a new client."""
    with contextlib.ExitStack() as stack:

        def new_host(options=cluster.RECOMMENDED, **settings):
            return stack.enter_context(Host(mount(options), **settings))

        yield new_host


@pytest.fixture
def report(request):
    """A function that adds a row to the table of RPCs, which is printed after the tests."""
    return request.config.stash.setdefault(RPC_ROWS, []).append


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(RPC_ROWS, None):
        heading = ["| NFS | Format | Step | RPCs | By operation |", "|---|---|---|---|---|"]
        terminalreporter.write_line("\n".join(["", *heading, *rows, ""]))
