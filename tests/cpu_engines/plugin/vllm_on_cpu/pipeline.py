"""Adds what pipeline parallelism needs to the CPU backend of the oldest releases."""

import torch
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu.shm import _StreamPlaceholder, noop


def install(runner):
    _StreamPlaceholder.record_event = _StreamPlaceholder.wait_event = noop
    torch.Tensor.record_stream = noop

    # The V1 model runner allocates these tensors in its warm-up, which the test worker skips.
    if runner.intermediate_tensors is None and not get_pp_group().is_first_rank:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )
