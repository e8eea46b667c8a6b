"""Images that this server neither prepares nor encodes, so that their hashes prove nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ECTransferConfig, VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

# In `extra_args`, which travel from the front end to the scheduler.
_PREPARED_ELSEWHERE = "ucm_media_prepared_elsewhere"


def mark_prepared_elsewhere(sampling: SamplingParams) -> None:
    sampling.extra_args = {**(sampling.extra_args or {}), _PREPARED_ELSEWHERE: True}


def are_prepared_elsewhere(request: Request) -> bool:
    sampling: SamplingParams = request.sampling_params
    return _PREPARED_ELSEWHERE in (sampling.extra_args or ())


def are_encoded_elsewhere(config: VllmConfig) -> bool:
    """An encoder-cache connector's entries can be another server's, or outlast any weights."""
    transfer: ECTransferConfig | None = config.ec_transfer_config
    return transfer is not None and bool(transfer.is_ec_consumer)


def uncovered(request: Request, config: VllmConfig) -> str | None:
    """As `support.uncovered_input`."""
    if request.mm_features and are_encoded_elsewhere(config):
        return "an image whose embeddings --ec-transfer-config can bring from elsewhere"
    if request.mm_features and are_prepared_elsewhere(request):
        return "an image that came ready prepared, with a hash that nobody has checked"
    return None
