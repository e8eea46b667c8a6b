"""These tests use the fixtures of the vLLM suite."""

from tests.engines.conftest import (  # noqa: F401
    kind,
    our_log,
    start,
    template,
    template_of,
)
from tests.engines.scheduler.conftest import start_with_metrics  # noqa: F401
