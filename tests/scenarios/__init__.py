"""Tests that every engine has to pass on a real server.

Each engine's suite inherits the classes in this package, and provides the fixture `launch`.
`launch(model, store, ranks=1, hybrid=False, **settings)` returns a server that is not yet started.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("asking", "hybrid", "ranks", "restart", "stuck_mount"))
)
