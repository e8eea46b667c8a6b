"""The lost-mount scenario, on an SGLang server that exports metrics."""

import pytest

from tests.scenarios.lost_mount import LostMount
from tests.sglang.launching import serve

pytestmark = pytest.mark.full


@pytest.fixture
def launch():
    return lambda model, store, **settings: serve(model, store, "--enable-metrics", **settings)


class TestLostMount(LostMount):
    pass
