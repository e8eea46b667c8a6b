"""Failure recovery needs no patch: SGLang recomputes whatever the backend could not load."""

import pytest

from tests.scenarios.ranks import TwoRanks
from tests.scenarios.stuck_mount import StuckMount

pytestmark = pytest.mark.full


class TestTwoRanks(TwoRanks):
    pass


class TestStuckMount(StuckMount):
    pass
