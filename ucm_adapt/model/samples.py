"""Samples a tensor's elements: enough of them to recognise a fine-tune, and quickly at any size.

Elements are read as integers of the same width, which works for every dtype and keeps each bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

SAMPLES = 8192  # Elements for each tensor. A tensor with no more than this is read whole.
# The stride between scattered samples. It is prime, so that the samples do not all fall into the
# same few rows or columns.
_STEP = 2_654_435_761
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RUNS = 8
_RUN_LENGTH = SAMPLES // _RUNS


class UnreadableError(Exception):
    """The tensor has no bytes that we can read, as when it is on the meta device."""


def has_bytes(tensor: torch.Tensor) -> bool:
    """Whether the tensor has elements in plain memory: not empty, sparse, meta or a wrapper."""
    is_plain = size(tensor) > 0 and not hasattr(tensor, "__tensor_flatten__")
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta


def size(tensor: torch.Tensor) -> int:
    """The tensor's size in bytes. A lazy parameter, such as GGUF's, has 0 until it is loaded."""
    return 0 if torch.nn.parameter.is_lazy(tensor) else int(tensor.numel() * tensor.element_size())


def scattered(tensor: torch.Tensor) -> bytes:
    """Samples single elements from all over a tensor that is already in memory."""
    return _read(tensor, _scattered)


def in_runs(tensor: torch.Tensor) -> bytes:
    """Samples eight evenly spaced runs of 1,024 elements, from a tensor that may be a mapped file.

    Scattered samples would make every rank read every page of the checkpoint.
    """
    return _read(tensor, _runs)


def of_each_expert(experts: torch.Tensor | Sequence[torch.Tensor]) -> list[bytes]:
    """Samples the same elements of each expert, so that a moved expert keeps its sample.

    vLLM keeps a layer's experts in one tensor with a row for each, and vllm-ascend in a list.
    """
    if isinstance(experts, torch.Tensor):
        return _of_each_row(experts)
    return [scattered(expert) for expert in experts]


def _of_each_row(matrix: torch.Tensor) -> list[bytes]:
    bits = _bits(matrix).flatten(1)
    if bits.shape[1] > SAMPLES:
        bits = bits[:, _scattered_indices(bits.shape[1], bits.device)]
    return [row.tobytes() for row in bits.cpu().numpy()]


def _read(tensor: torch.Tensor, choose: Callable[[torch.Tensor], torch.Tensor]) -> bytes:
    try:
        bits = _bits(tensor)
        if bits.numel() > SAMPLES:
            bits = choose(bits)
        return bytes(bits.cpu().numpy().tobytes())
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnreadableError(str(error)) from error


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])


def _scattered(bits: torch.Tensor) -> torch.Tensor:
    # The tensor is indexed in its own shape, because flattening would copy a transposed weight.
    return bits[torch.unravel_index(_scattered_indices(bits.numel(), bits.device), bits.shape)]


def _runs(bits: torch.Tensor) -> torch.Tensor:
    step = (bits.numel() - _RUN_LENGTH) // (_RUNS - 1)
    return bits.reshape(-1).unfold(0, _RUN_LENGTH, step)


def _scattered_indices(elements: int, device: torch.device) -> torch.Tensor:
    return torch.arange(SAMPLES, device=device) * _STEP % elements
