"""The fixtures that every engine's suite has."""

import functools

import pytest

from tests.cpu_engines.models import make_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(lambda kind: make_model(tmp_path_factory.mktemp("model"), kind))


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("dense")


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"
