"""A fingerprint of the weights that a worker really loaded, whatever their path or name."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest

SAMPLES = 8192  # elements of each tensor
# A prime, so that the samples do not fall into step with a tensor's rows or columns.
_STEP = 2_654_435_761
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(model: torch.nn.Module, except_at: Collection[int] = ()) -> str:
    """Covers every parameter and persistent buffer, which is where scales are kept.

    A tensor that starts at one of the addresses in `except_at` is left out.
    """
    _require_readable(model)
    fields = []
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if isinstance(tensor, torch.Tensor) and not (except_at and tensor.data_ptr() in except_at):
            header = f"{name} {tensor.dtype} {tuple(tensor.shape)}"
            fields.append(digest(header.encode(), _sample(name, tensor)))
    return digest(*fields).hex()


def samples_of_each(experts: torch.Tensor | Sequence[torch.Tensor]) -> list[bytes]:
    """The same elements of each expert. vLLM has a matrix with a row for each; Ascend, a list."""
    if not isinstance(experts, torch.Tensor):
        return [_sample("of an expert", expert) for expert in experts]
    bits = experts.detach().view(_SAME_WIDTH[experts.element_size()]).flatten(1)
    if bits.shape[1] > SAMPLES:
        bits = bits[:, _places(bits.shape[1], bits.device)]
    return [row.tobytes() for row in bits.cpu().numpy()]


def whole(tensor: torch.Tensor | None) -> bytes:
    """A digest of every element, for something as small as an adapter."""
    if tensor is None:
        return b""
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)}".encode() + hashlib.sha256(data).digest()


def _sample(name: str, tensor: torch.Tensor) -> bytes:
    try:
        bits = tensor.detach().view(_SAME_WIDTH[tensor.element_size()])
        if bits.numel() > SAMPLES:
            # Indexed in place: flattening would copy a transposed weight.
            bits = bits[torch.unravel_index(_places(bits.numel(), bits.device), bits.shape)]
        return bytes(bits.cpu().numpy().tobytes())
    except (KeyError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"cannot fingerprint the weight {name}: {error}") from error


def _places(elements: int, device: torch.device) -> torch.Tensor:
    return torch.arange(SAMPLES, device=device) * _STEP % elements


def _require_readable(model: torch.nn.Module) -> None:
    """Some CPU kernels keep a layer's weights themselves, and leave it an empty parameter."""
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        own.pop("bias", None)
        if "weight" in own and not any(parameter.numel() for parameter in own.values()):
            raise UnsupportedError(
                f"cannot fingerprint the weights of {name}: its kernel has packed them out of "
                "reach, so this model could not be told from a fine-tune of it"
            )
