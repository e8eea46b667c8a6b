import pytest
import torch


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    return torch.device("cuda" if request.config.getoption("--gpu") else "cpu")


@pytest.fixture(params=["ESA", "GSAOnDevice", "KVStarMultiStep"])
def name(request):
    """Of a method."""
    return request.param
