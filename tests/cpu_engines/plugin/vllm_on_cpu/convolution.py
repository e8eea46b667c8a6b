"""The causal convolution kernels that every recurrent layer calls, in plain torch.

The states are indexed [blocks, channels, tokens], with the oldest token first, whatever their order
in memory.
"""

from itertools import pairwise

import torch
from torch.nn.functional import conv1d, silu


def _convolve(tokens, weight, bias, activation):
    output = conv1d(tokens.to(weight)[None], weight[:, None], bias, groups=len(weight))[0]
    return silu(output) if activation else output


def causal_conv1d_fn(
    x, weight, bias, *, conv_states, query_start_loc, cache_indices, has_initial_state, **options
):
    """The prefill kernel. `x` is [channels, tokens]."""
    if options.get("initial_state_idx") is not None:
        raise NotImplementedError('the test backend has no "all" Mamba cache mode')
    kept, output = weight.shape[1] - 1, torch.empty_like(x)
    for row, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[int(cache_indices[row]), :, :kept]
        history = state if has_initial_state[row] else torch.zeros_like(state)
        tokens = torch.cat([history, x[:, start:stop]], dim=1)
        output[:, start:stop] = _convolve(tokens, weight, bias, options["activation"])
        state.copy_(tokens[:, -kept:])
    return output


def causal_conv1d_update(
    x,
    states,
    weight,
    bias,
    activation,
    *,
    conv_state_indices,
    num_accepted_tokens=None,
    query_start_loc=None,
    **options,
):
    """The decode kernel. `x` is [tokens, channels].

    Draft tokens stay in the state until the next step says how many of them were accepted.
    """
    kept, output = weight.shape[1] - 1, torch.empty_like(x)
    starts = range(len(x) + 1) if query_start_loc is None else query_start_loc.tolist()
    blocks = conv_state_indices.reshape(len(conv_state_indices), -1)[:, 0].tolist()
    for row, (block, (start, stop)) in enumerate(zip(blocks, pairwise(starts), strict=False)):
        first = 0 if num_accepted_tokens is None else int(num_accepted_tokens[row]) - 1
        tokens = torch.cat([states[block, :, first : first + kept], x[start:stop].T], dim=1)
        output[start:stop] = _convolve(tokens, weight, bias, activation).T
        states[block, :, : tokens.shape[1] - 1] = tokens[:, 1:]
    return output
