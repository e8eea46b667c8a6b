"""What every engine has to do. Each engine's suite inherits these classes, and gives them `launch`.

`launch(model, store, ranks=1, hybrid=False, **settings)` returns a server that is not yet started.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("asking", "hybrid", "ranks", "restart", "stuck_mount"))
)
