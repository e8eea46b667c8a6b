"""Hybrid models need no patch: SGLang's own radix tree asks the backend for their states."""

import pytest

from tests.scenarios.hybrid import Hybrid

pytestmark = pytest.mark.full


class TestHybrid(Hybrid):
    pass
