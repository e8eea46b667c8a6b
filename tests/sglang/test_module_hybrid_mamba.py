"""SGLang needs no patch for this: its own tree asks the backend for states."""

import pytest

from tests.scenarios.hybrid import Hybrid

pytestmark = pytest.mark.full


class TestHybrid(Hybrid):
    pass
