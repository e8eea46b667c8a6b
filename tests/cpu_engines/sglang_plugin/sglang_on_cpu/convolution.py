"""The short convolution's kernels in plain torch. A request's state is its most recent inputs."""

import torch


def lend_to(model):
    """Replace the kernels that the module `model` has imported."""
    model.causal_conv1d_fn, model.causal_conv1d_update = _prefill, _decode


def _convolve(inputs, state, weight, bias):
    """Convolve `inputs`, which is [channels, tokens], and leave its last tokens in `state`."""
    both = torch.cat([state.to(inputs.dtype), inputs], dim=1)
    state.copy_(both[:, -state.shape[1] :])
    outputs = torch.nn.functional.conv1d(both, weight[:, None], bias, groups=len(weight))
    return outputs[:, -inputs.shape[1] :]


def _prefill(x, weight, bias, query_start_loc, cache_indices, has_initial_state, conv_states, **_):
    pieces = x.split(query_start_loc.diff().tolist(), dim=1)
    conv_states[cache_indices[~has_initial_state].long()] = 0
    slots = zip(pieces, cache_indices, strict=True)
    return torch.cat([_convolve(p, conv_states[slot], weight, bias) for p, slot in slots], dim=1)


def _decode(x, conv_states, weight, bias, conv_state_indices, **_):
    slots = zip(x[:, :, None], conv_state_indices, strict=True)
    return torch.cat([_convolve(p, conv_states[slot], weight, bias).T for p, slot in slots])
