"""Builds the last release, once for all the runs in this checkout."""

import pytest

from tests.released import build


@pytest.fixture(scope="session")
def last_release(pytestconfig):
    """The environment variables with which a server runs the last release."""
    return build.variables(pytestconfig.cache.mkdir("last-release"))
