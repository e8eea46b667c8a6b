"""Fixtures for the device, and for running a test once with each built-in method."""

import pytest
import torch


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    return torch.device("cuda" if request.config.getoption("--gpu") else "cpu")


@pytest.fixture(params=["ESA", "GSAOnDevice", "KVStarMultiStep"])
def name(request):
    """The name of a built-in method."""
    return request.param
