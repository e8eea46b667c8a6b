"""Recognises media items that this server does not preprocess, or does not encode, itself.

The hash of such an item says nothing certain about its embeddings, so its request bypasses us.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ECTransferConfig, VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

# A key in `SamplingParams.extra_args`, which travel from the API server to the scheduler.
_PREPARED_ELSEWHERE = "ucm_media_prepared_elsewhere"


def mark_prepared_elsewhere(sampling: SamplingParams) -> None:
    """Marks a request whose client has sent its media as tensors, with hashes of its choice."""
    sampling.extra_args = {**(sampling.extra_args or {}), _PREPARED_ELSEWHERE: True}


def are_prepared_elsewhere(request: Request) -> bool:
    sampling: SamplingParams = request.sampling_params
    return _PREPARED_ELSEWHERE in (sampling.extra_args or ())


def are_encoded_elsewhere(config: VllmConfig) -> bool:
    """Whether an encoder-cache connector brings embeddings, which may be from other weights."""
    transfer: ECTransferConfig | None = config.ec_transfer_config
    return transfer is not None and bool(transfer.is_ec_consumer)


def bypass_reason(request: Request, config: VllmConfig) -> str | None:
    """Describes such an item for the log, if the request has one."""
    if request.mm_features and are_encoded_elsewhere(config):
        return "a media item whose embeddings --ec-transfer-config can bring from elsewhere"
    if request.mm_features and are_prepared_elsewhere(request):
        return "a media item that came ready prepared, with a hash that nobody has checked"
    return None
