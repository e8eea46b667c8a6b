from tests.engines.conftest import (  # noqa: F401
    kind,
    model,
    model_of,
    our_log,
    start,
    store,
    template,
    template_of,
)
from tests.engines.test_metrics import watched  # noqa: F401
