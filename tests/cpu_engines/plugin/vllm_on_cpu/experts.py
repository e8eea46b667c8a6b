"""What mixture-of-experts layers need and the CPU backend lacks, in plain torch."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def prepack(weight, packed, isa):
    packed.copy_(weight)


def fused_moe(output, hidden, up, down, up_bias, down_bias, weights, chosen, *options):
    if up_bias is not None or down_bias is not None or "silu" not in options:
        raise NotImplementedError("the test backend has only SiLU experts without biases")
    gate, value = torch.einsum("th,tkih->tki", hidden, up[chosen.long()]).chunk(2, dim=-1)
    inner = torch.nn.functional.silu(gate) * value
    output.copy_(torch.einsum("tki,tkhi,tk->th", inner, down[chosen.long()], weights.to(inner)))


def _from_every_rank(communicator, tensor):
    tensors = [None] * communicator.world_size
    torch.distributed.all_gather_object(tensors, tensor, group=communicator.cpu_group)
    return tensors


def all_gatherv(communicator, tensors, dim=0, sizes=None):
    if isinstance(tensors, torch.Tensor):
        return torch.cat(_from_every_rank(communicator, tensors), dim)
    return [all_gatherv(communicator, tensor, dim) for tensor in tensors]


def reduce_scatterv(communicator, tensor, dim=-1, sizes=None):
    total = sum(_from_every_rank(communicator, tensor))
    shares = total.split(list(sizes), dim) if sizes else total.chunk(communicator.world_size, dim)
    return shares[communicator.rank_in_group]


def install():
    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
    torch.ops._C.prepack_moe_weight = prepack
    torch.ops._C.cpu_fused_moe = fused_moe
