"""Chooses the device, and runs each test that takes a `path` on every copy path that it has."""

import pytest
import torch

from ucm_adapt.devices import copy_paths


def _accelerator(config):
    if not config.getoption("--gpu"):
        return torch.device("cpu")
    if not torch.accelerator.is_available():
        raise pytest.UsageError("--gpu was given, and torch finds no accelerator")
    return torch.device(torch.accelerator.current_accelerator().type, 0)


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        metafunc.parametrize("path", copy_paths(_accelerator(metafunc.config)))


@pytest.fixture
def accelerator(request):
    torch.manual_seed(0)
    return _accelerator(request.config)
