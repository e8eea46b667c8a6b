"""A fingerprint of the weights that a worker really loaded, whatever their path or name."""

from __future__ import annotations

import hashlib

import torch

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest

SAMPLES = 8192  # elements of each tensor
# A prime, so that the samples do not fall into step with a tensor's rows or columns.
_STEP = 2_654_435_761
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(model: torch.nn.Module) -> str:
    """Covers every parameter and persistent buffer, which is where scales are kept."""
    _require_readable(model)
    fields = []
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if isinstance(tensor, torch.Tensor):
            header = f"{name} {tensor.dtype} {tuple(tensor.shape)}"
            fields.append(digest(header.encode(), _sample(name, tensor)))
    return digest(*fields).hex()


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
            flat = torch.arange(SAMPLES, device=bits.device) * _STEP % bits.numel()
            # Indexed in place: flattening would copy a transposed weight.
            bits = bits[torch.unravel_index(flat, bits.shape)]
        return bytes(bits.cpu().numpy().tobytes())
    except (KeyError, RuntimeError, TypeError) as error:
        raise UnsupportedError(f"cannot fingerprint the weight {name}: {error}") from error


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
