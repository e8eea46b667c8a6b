import pytest

from tests.cpu_engines.models import make_model
from tests.engines.harness import Engine, Template, patches, ucm


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def template(model, tmp_path_factory):
    return Template.boot(model, tmp_path_factory.mktemp("template"))


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.fixture
def start(template, store):
    """Starts an engine with empty KV memory on the test's store; a second call is a restart."""
    engines = []

    def start(**options):
        engines.append(Engine(template, store, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def two_children(store, tmp_path):
    (tmp_path / "second").mkdir()
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [ucm(store), ucm(tmp_path / "second")]},
    }


@pytest.fixture
def patched():
    with patches():
        yield


@pytest.fixture(autouse=True)
def our_log(caplog):
    from ucm_adapt.log import logger

    caplog.set_level("INFO", logger.name)
    logger.propagate = True
