from tests.engines.conftest import model, our_log, start, store, template  # noqa: F401
