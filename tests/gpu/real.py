"""The same buffer as the stand-in's, as a CUDA tensor."""

import torch

_BUSY_CYCLES = 200_000_000  # about a tenth of a second


class TensorBuffer:
    def __init__(self, size):
        self._tensor = torch.zeros(size, dtype=torch.uint8, device="cuda:0")
        self.address = self._tensor.data_ptr()
        self.stream = torch.cuda.current_stream(0).cuda_stream

    def compute(self, data):
        """Queue a write behind enough work that a copy which does not wait gets ahead of it."""
        staged = torch.frombuffer(bytearray(data), dtype=torch.uint8).to("cuda:0")
        torch.cuda._sleep(_BUSY_CYCLES)
        self._tensor[: len(data)].copy_(staged)

    def read(self):
        return self._tensor.cpu().numpy().tobytes()
