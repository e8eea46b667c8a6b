"""The options and fixtures that all test suites share."""

import functools
import json
import shutil

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on a real GPU, with torch")
    parser.addoption(
        "--one-mutant-in", type=int, default=1, metavar="N", help="try every Nth of tests/releases"
    )


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the directory of a tiny random model of a kind, which is built once for each run."""
    from tests.cpu_engines.models import make_model  # Only the engines' environments have torch.

    return functools.cache(lambda kind: make_model(tmp_path_factory.mktemp("model"), kind))


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("dense")


@pytest.fixture
def corrupt_model(model_of, tmp_path):
    """A function that copies a model, overrides its configuration, and corrupts its weights."""

    def copy_model(kind="dense", **config):
        copy = shutil.copytree(model_of(kind), tmp_path / "model")
        (copy / "model.safetensors").write_bytes(b"These are not weights.")
        file = copy / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | config))
        return copy

    return copy_model


@pytest.fixture
def store(tmp_path):
    """An empty directory for the test's store."""
    (tmp_path / "store").mkdir()
    return tmp_path / "store"
