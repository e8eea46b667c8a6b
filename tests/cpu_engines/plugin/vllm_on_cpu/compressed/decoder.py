"""The decoder layers, reduced to attention and a plain residual stream.

The experts, and the hyper-connections that mix several residual streams, keep nothing from one
token to the next. So they are built and loaded, but not run. As in vLLM, a layer returns its output
apart from the streams, and whoever comes next adds the two.
"""

import torch
from vllm.forward_context import get_forward_context

from vllm_on_cpu.compressed import attention
from vllm_on_cpu.compressed.arithmetic import normed


def forward_v4(layer, x, positions, input_ids, post_mix=None, res_mix=None, residual=None, **_):
    streams = _streams(layer, x, residual)
    return _run(attention.forward_v4, layer, streams, positions), streams, None, None


def forward_v41(layer, x, positions, input_ids, pre_mix, post_mix, res_mix, residual, *_, **__):
    streams = _streams(layer, x, residual)
    mix = torch.ones(streams.shape[:2])
    return _run(attention.forward_v41, layer, streams, positions), streams, mix, mix, mix, None


def write_v41(layer, x, positions, input_ids, pre_mix, post_mix, res_mix, residual):
    """The last layer that has compressed KV writes it for every token, but attends for a few."""
    _run(attention.write_v41, layer, _streams(layer, x, residual), positions)


def add_to_streams(x, streams, *mixes):
    return streams + x[:, None]


def join_streams(streams, *weights):
    return streams.mean(1)


def _streams(layer, x, residual):
    if residual is not None:
        return add_to_streams(x, residual)
    return x if x.dim() == 3 else x[:, None].repeat(1, layer.hc_mult, 1)


def _run(function, layer, streams, positions):
    hidden = normed(join_streams(streams), layer.attn_norm).to(streams.dtype)
    if get_forward_context().attn_metadata is None:  # vLLM is only measuring its memory.
        return hidden
    return function(layer.attn, hidden, positions)
