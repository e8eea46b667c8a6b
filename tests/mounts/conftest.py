"""These tests use the fixtures of the vLLM suite."""

from tests.engines.conftest import (  # noqa: F401
    kind,
    launch,
    our_log,
    start,
    template,
    template_of,
)
