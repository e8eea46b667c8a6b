"""The gated delta rule's kernels in plain torch. A state is [heads, value, key], as on a GPU."""

from itertools import pairwise

import torch
from torch.nn.functional import softplus


def _unit(vectors):
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _gates(a, b, a_log, dt_bias):
    return -a_log.float().exp() * softplus(a.float() + dt_bias), b.float().sigmoid()


def _split(packed, value_heads, key_size, value_size):
    keys = (packed.shape[1] - value_heads * value_size) // 2
    q, k, v = packed.split([keys, keys, value_heads * value_size], dim=1)
    return (
        q.unflatten(1, (-1, key_size)),
        k.unflatten(1, (-1, key_size)),
        v.unflatten(1, (-1, value_size)),
    )


def _step(state, q, k, v, log_decay, beta):
    """Return one token's output, and the state after that token."""
    q, k = (t.float().repeat_interleave(len(v) // len(t), dim=0)[:, None] for t in (q, k))
    state = state * log_decay.exp()[:, None, None]
    state = state + ((v - (state * k).sum(-1)) * beta[:, None])[..., None] * k
    return (state * q).sum(-1) * k.shape[-1] ** -0.5, state


def fused_post_conv_prep(*, conv_output, a, b, A_log, dt_bias, head_k_dim, head_v_dim, **options):
    q, k, v = _split(conv_output, len(A_log), head_k_dim, head_v_dim)
    return _unit(q), _unit(k), v, *_gates(a, b, A_log, dt_bias)


def fla_chunk_gated_delta_rule(*, q, k, v, g, beta, initial_state, cu_seqlens, **options):
    output, states = torch.empty_like(v), list(initial_state)
    checkpoints = options.get("checkpoint_offsets")
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        for t in range(start, stop):
            output[0, t], states[row] = _step(states[row], *(x[0, t] for x in (q, k, v, g, beta)))
            if checkpoints is not None and t + 1 - start == checkpoints[row]:
                options["checkpoint_state"][row] = states[row]
    return output, torch.stack(states)


def fused_sigmoid_gating_delta_rule_update(
    *, A_log, a, b, dt_bias, q, k, v, initial_state, cu_seqlens, ssm_state_indices, **options
):
    """The decode kernel. The state after each draft token goes into a separate block."""
    inputs = _unit(q[0]), _unit(k[0]), v[0], *_gates(a, b, A_log, dt_bias)
    output, accepted = torch.empty_like(v), options.get("num_accepted_tokens")
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        blocks = ssm_state_indices[row].reshape(-1).tolist()
        state = initial_state[blocks[0 if accepted is None else accepted[row] - 1]]
        for t, block in zip(range(start, stop), blocks, strict=False):
            output[0, t], state = _step(state, *(x[t] for x in inputs))
            initial_state[block] = state
    return output, initial_state


def fused_recurrent_gated_delta_rule_packed_decode(*, mixed_qkv, out, **arguments):
    _, heads, value_size, key_size = arguments["initial_state"].shape
    q, k, v = _split(mixed_qkv, heads, key_size, value_size)
    output, _ = fused_sigmoid_gating_delta_rule_update(
        q=q[None], k=k[None], v=v[None], cu_seqlens=torch.arange(len(q) + 1), **arguments
    )
    out[:, 0] = output[0]


def gather_initial_states(states, blocks, has_initial_state):
    return torch.where(has_initial_state[:, None, None, None], states[blocks], 0)


def scatter_states(states, new, blocks):
    states[blocks] = new.to(states)
