"""SGLang needs no patch for this: it recomputes what the backend says it could not load."""

import pytest

from tests.scenarios.ranks import TwoRanks
from tests.scenarios.stuck_mount import StuckMount

pytestmark = pytest.mark.full


class TestTwoRanks(TwoRanks):
    pass


class TestStuckMount(StuckMount):
    pass
