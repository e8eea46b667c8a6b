"""Mamba2's state-space kernels in plain torch. A state is [heads, channels, state size]."""

from itertools import pairwise

import torch
from torch.nn.functional import softplus


def _step(state, x, dt, a, b, c):
    """Return one token's output and the state after it. `dt` and `a` have a value for each head."""
    b, c = (t.repeat_interleave(len(x) // len(t), dim=0)[:, None] for t in (b, c))
    state = state * (dt * a).exp()[:, None, None] + (dt[:, None] * x)[..., None] * b
    return (state * c).sum(-1), state


def mamba_chunk_scan_combined_varlen(
    x, dt, a, b, c, *, D, dt_bias, cu_seqlens, initial_states, out, state_dtype, **options
):
    """The prefill kernel. It returns the state after each sequence, or if asked, each chunk."""
    if initial_states is None:
        initial_states = torch.zeros(len(cu_seqlens) - 1, *x.shape[1:], b.shape[-1])
    ends = options["cu_chunk_seqlens"] if options["return_intermediate_states"] else cu_seqlens
    dt, ends, states = softplus(dt.float() + dt_bias), set(ends.tolist()), []
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        state = initial_states[row]
        for t in range(start, stop):
            out[t], state = _step(state, x[t], dt[t], a, b[t], c[t])
            if t + 1 in ends:
                states.append(state)
    out += D[:, None] * x
    states = torch.stack(states).to(state_dtype)
    if options.get("final_states_out") is not None:
        options["final_states_out"][options["final_state_indices"]] = states
    return states


def selective_state_update(
    states, x, dt, a, b, c, d, dt_bias, *, state_batch_indices, out, cu_seqlens, **options
):
    """The decode kernel. The state after each draft token goes into a separate block."""
    dt, accepted = softplus(dt.float() + dt_bias)[..., 0], options["num_accepted_tokens"]
    starts = range(len(x) + 1) if cu_seqlens is None else cu_seqlens.tolist()
    for row, (start, stop) in enumerate(pairwise(starts)):
        blocks = state_batch_indices[row].reshape(-1).tolist()
        state = states[blocks[0 if accepted is None else accepted[row] - 1]]
        for t, block in zip(range(start, stop), blocks, strict=False):
            out[t], state = _step(state, x[t], dt[t], a[:, 0, 0], b[t], c[t])
            states[block] = state
    out += d * x
