"""Plain torch versions of what mixture-of-experts layers need and vLLM's CPU backend lacks."""

import functools

import torch
from torch.nn.functional import gelu, silu
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

_GATES = {"silu": silu, "gelu": gelu, "gelu_tanh": functools.partial(gelu, approximate="tanh")}


def prepack(weight, packed, isa):
    packed.copy_(weight)


def _activate(inner, activation):
    if activation == "relu2_no_mul":
        return inner.relu().square()
    if activation == "swigluoai":  # gpt-oss's activation, in which gates and values alternate.
        gate, value = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (value + 1)
    gate, value = inner.chunk(2, dim=-1)
    return _GATES[activation](gate) * value


def fused_moe(output, hidden, up, down, up_bias, down_bias, weights, chosen, *options):
    weighted_already, activation, _ = options
    chosen = chosen.long()
    inner = torch.einsum("th,tkih->tki", hidden, up[chosen])
    if up_bias is not None:
        inner += up_bias[chosen]
    outer = torch.einsum("tki,tkhi->tkh", _activate(inner, activation), down[chosen])
    if down_bias is not None:
        outer += down_bias[chosen]
    output.copy_((outer if weighted_already else outer * weights[..., None].to(outer)).sum(1))


def topk_softmax(weights, chosen, order, logits, renormalize, bias=None, padding=None):
    """Choose each token's experts. `bias` affects which are chosen, but not their weights."""
    scores = logits.float().softmax(-1)
    chosen.copy_((scores if bias is None else scores + bias).topk(chosen.shape[1]).indices)
    weights.copy_(scores.gather(1, chosen.long()))
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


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
    torch.ops._moe_C.topk_softmax = topk_softmax
