from tests.engines.conftest import (  # noqa: F401
    kind,
    launch,
    model,
    model_of,
    our_log,
    start,
    store,
    template,
    template_of,
)
