"""The conformance tests, on torch's tensors and by every copy path."""

import pytest
import torch

from tests.gpu.conformance import Conformance
from ucm_adapt.devices import current_stream, open_device
from ucm_adapt.store import StoreConfig

_BUSY_CYCLES = 200_000_000  # This keeps a GPU busy for about a tenth of a second.


class TensorBuffer:
    """The buffer that `Conformance` asks for, in a torch tensor."""

    def __init__(self, tensor):
        self._tensor = tensor
        self.address = tensor.data_ptr()
        self.stream = current_stream(tensor.device)

    def compute(self, data):
        """Queue a write behind enough work that a copy which does not wait gets ahead of it."""
        staged = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._tensor.device)
        if staged.is_cuda:
            torch.cuda._sleep(_BUSY_CYCLES)
        self._tensor[: len(data)].copy_(staged)

    def read(self):
        return self._tensor.cpu().numpy().tobytes()


class TestEachPath(Conformance):
    @pytest.fixture
    def tensors(self, accelerator):
        return [torch.zeros(8 << 20, dtype=torch.uint8, device=accelerator) for _ in range(3)]

    @pytest.fixture
    def new_buffer(self, tensors):
        unused = iter(tensors)
        return lambda size: TensorBuffer(next(unused)[:size])

    @pytest.fixture
    def device(self, tensors, path):
        return open_device(tensors, StoreConfig([], store_pipeline="Cache", cuda_copy=path))
