"""Reads a few of a tensor's bytes: enough to tell a fine-tune, and quick at any size."""

from __future__ import annotations

from collections.abc import Callable

import torch

SAMPLES = 8192  # elements of each tensor
# A prime, so that the samples do not fall into step with a tensor's rows or columns.
_STEP = 2_654_435_761
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RUNS = 8
_RUN_LENGTH = SAMPLES // _RUNS


class UnreadableError(Exception):
    """The tensor has no bytes that we can read, as when it is on the meta device."""


def has_bytes(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in a storage of its own."""
    is_plain = size(tensor) > 0 and not hasattr(tensor, "__tensor_flatten__")
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta


def size(tensor: torch.Tensor) -> int:
    """In bytes. A lazy parameter, as GGUF's are, has none until it is loaded."""
    return 0 if torch.nn.parameter.is_lazy(tensor) else int(tensor.numel() * tensor.element_size())


def scattered(tensor: torch.Tensor) -> bytes:
    """Single elements from all over a tensor that is in memory."""
    return _read(tensor, _scattered)


def in_runs(tensor: torch.Tensor) -> bytes:
    """As many elements in eight evenly spaced runs, for a tensor that may be mapped from a file.

    Scattered elements would have every rank read every page of the checkpoint.
    """
    return _read(tensor, _runs)


def of_each_row(matrix: torch.Tensor) -> list[bytes]:
    bits = _bits(matrix).flatten(1)
    if bits.shape[1] > SAMPLES:
        bits = bits[:, _places(bits.shape[1], bits.device)]
    return [row.tobytes() for row in bits.cpu().numpy()]


def _read(tensor: torch.Tensor, choose: Callable[[torch.Tensor], torch.Tensor]) -> bytes:
    try:
        bits = _bits(tensor)
        return bytes((choose(bits) if bits.numel() > SAMPLES else bits).cpu().numpy().tobytes())
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnreadableError(str(error)) from error


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_SAME_WIDTH[tensor.element_size()])


def _scattered(bits: torch.Tensor) -> torch.Tensor:
    # Indexed in place: flattening would copy a transposed weight.
    return bits[torch.unravel_index(_places(bits.numel(), bits.device), bits.shape)]


def _runs(bits: torch.Tensor) -> torch.Tensor:
    step = (bits.numel() - _RUN_LENGTH) // (_RUNS - 1)
    return bits.reshape(-1).unfold(0, _RUN_LENGTH, step)


def _places(elements: int, device: torch.device) -> torch.Tensor:
    return torch.arange(SAMPLES, device=device) * _STEP % elements
