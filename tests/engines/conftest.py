"""The fixtures of the vLLM suite. Most tests use `start`, which gives an engine of the harness."""

import functools

import pytest
from vllm.distributed import model_parallel_is_initialized

from tests.cpu_engines.flagships import llm_args_of
from tests.cpu_engines.server import Server, connector
from tests.engines.support.harness import Engine, patches, ucm
from tests.engines.support.template import Template
from tests.scenarios.asking import BLOCK


@pytest.fixture(scope="session")
def template_of(model_of):
    """Gives the `Template` for a kind of model, and boots vLLM only if none is cached."""

    @functools.cache
    def boot(kind):
        if kind != "mixed":
            return Template.boot(model_of(kind), **llm_args_of(kind))
        # The mixed model has full attention and a state in blocks of 16 tokens, and a sliding
        # window in blocks of 32.
        window = Template.boot(model_of("sliding window"), block_size=32)
        hybrid = Template.boot(model_of("short convolution"))
        return hybrid.with_group_of(window, "model.layers.0.self_attn.attn")

    def template_of(kind):
        # A real `LLM` has shut down since, and has destroyed the templates' process groups.
        if not model_parallel_is_initialized():
            boot.cache_clear()
        return boot(kind)

    return template_of


@pytest.fixture
def kind():
    """The kind of model that `start` imitates. A test can parametrize this fixture."""
    return "dense"


@pytest.fixture
def template(template_of, kind):
    return template_of(kind)


@pytest.fixture
def launch():
    """Builds a real server, in the way that the shared tests in tests/scenarios expect."""

    def launch(model, store, ranks=1, hybrid=False, **settings):
        config = connector({"storage_backends": str(store), **settings})
        caching = "--enable-prefix-caching" if hybrid else "--no-enable-prefix-caching"
        flags = ("--block-size", BLOCK, "--tensor-parallel-size", ranks, caching)
        return Server(model, config, *flags, directory=store.parent)

    return launch


@pytest.fixture
def start(template, store):
    """Starts a harness engine with empty KV memory on the test's store.

    A second call acts as a restart, since the new engine shares only the store with the first.
    """
    engines = []

    def start(**options):
        engines.append(Engine(template, store, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def two_children(store, tmp_path):
    """The configuration of a MultiConnector with two of our connectors, each on its own store."""
    (tmp_path / "second").mkdir()
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [ucm(store), ucm(tmp_path / "second")]},
    }


@pytest.fixture
def patched():
    """Applies every patch that the installed release needs, for the length of the test."""
    with patches():
        yield


@pytest.fixture(autouse=True)
def our_log(caplog):
    """Lets `caplog` see ucm-adapt's log, at every level."""
    from ucm_adapt.log import logger

    caplog.set_level("DEBUG", logger.name)
    logger.propagate = True
