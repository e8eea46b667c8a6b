"""Lets vLLM's expert load balancer (EPLB) run on a CPU, whose expert kernel knows nothing of it."""

from unittest import mock

import torch
from vllm.distributed import get_ep_group
from vllm.distributed.eplb import async_worker, eplb_state

from vllm_on_cpu import experts


def install(runner):
    """Call this before the model is loaded, which is when the balancer starts."""
    _stand_in_for_streams()

    def fused_moe(output, hidden, up, down, up_bias, down_bias, weights, chosen, *options):
        slots = _route(runner.eplb_state, up, chosen.long()) - get_ep_group().rank_in_group * len(
            up
        )
        is_here = (slots >= 0) & (slots < len(up))
        inputs = up, down, up_bias, down_bias, weights * is_here, slots * is_here
        experts.fused_moe(output, hidden, *inputs, *options)

    torch.ops._C.cpu_fused_moe = fused_moe


def _route(balancer, up, chosen):
    """Returns a slot of each chosen expert, among the slots of all ranks, and counts its use."""
    state, layer = next(
        (state, layer)
        for state in balancer.model_states.values()
        for layer, tensors in enumerate(state.model.expert_weights)
        if any(tensor.data_ptr() == up.data_ptr() for tensor in tensors)
    )
    replica = torch.arange(len(chosen))[:, None] % state.logical_replica_count[layer][chosen]
    slots = state.logical_to_physical_map[layer][chosen, replica]
    load = state.expert_load_pass[layer]
    load += slots.flatten().bincount(minlength=len(load))
    return slots


def _stand_in_for_streams():
    """A CPU runs everything in order, so the balancer's events and streams need do nothing."""

    class Event(torch.Event):
        def wait(self, stream=None):
            pass

        def elapsed_time(self, end):
            return 0

    class Stream(torch.cuda.Stream):
        def synchronize(self):
            pass

    torch.Event = torch.cuda.Event = Event
    torch.Stream = torch.accelerator.current_stream = Stream
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = Stream
    torch.accelerator.set_device_index = torch.accelerator.set_stream = lambda choice: None

    def start_async_worker(state, **options):
        state.device_index = state.cuda_device_index = 0  # Its name differs between releases.
        # Some releases would run the policy in a new process, which takes long to import vLLM.
        with mock.patch.object(async_worker, "EplbPolicyProcess", lambda _: None, create=True):
            return async_worker.start_async_worker(state, **options)

    eplb_state.start_async_worker = start_async_worker
