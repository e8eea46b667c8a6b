"""The kernels of Kimi Linear and Kimi K3, in plain torch.

Kimi's delta attention (KDA) is the gated delta rule with a decay for each key channel. A state is
[heads, value, key], as on a GPU.
"""

import sys
from itertools import pairwise
from unittest import mock

import torch
import wrapt
from torch.nn.functional import normalize, softplus

from vllm_on_cpu import convolution, gated_delta

_K3 = "vllm.models.kimi_k3.nvidia."


def _log_decay(raw, a_log, bias, lower_bound=None):
    """`raw` is [tokens, heads, channels]."""
    raw, rate = raw.float() + bias.view(raw.shape[1:]), a_log.view(-1, 1).exp()
    return -rate * softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()


def _states(state, q, k, v, log_decay, beta):
    """Yields each token's output, and the state after that token."""
    q, k = normalize(q.float(), dim=-1) * q.shape[-1] ** -0.5, normalize(k.float(), dim=-1)
    for t in range(len(q)):
        state = state * log_decay[t, :, None].exp()
        error = v[t] - (state * k[t, :, None]).sum(-1)
        state = state + (error * beta[t, :, None])[..., None] * k[t, :, None]
        yield (state * q[t, :, None]).sum(-1), state


def _beta(options):
    """Older releases apply the sigmoid before they call a kernel."""
    return options["beta"][0] if "beta" in options else options["raw_beta"][0].float().sigmoid()


def chunk_kda_with_fused_gate(*, q, k, v, raw_g, A_log, g_bias, initial_state, **options):
    decay = _log_decay(raw_g[0], A_log, g_bias, options.get("lower_bound"))
    inputs = q[0], k[0], v[0], decay, _beta(options)
    output = torch.empty_like(v) if options.get("out") is None else options["out"]
    final, checkpoints = list(initial_state), options.get("checkpoint_offsets")
    for row, (start, stop) in enumerate(pairwise(options["cu_seqlens"].tolist())):
        steps = _states(initial_state[row], *(each[start:stop] for each in inputs))
        for t, (output[0, t], final[row]) in enumerate(steps, start):
            if checkpoints is not None and t + 1 - start == checkpoints[row]:
                options["checkpoint_state"][row] = final[row]
    return output, torch.stack(final)


def fused_kda_gate(raw, a_log, head_size, g_bias):
    return _log_decay(raw.unflatten(1, (-1, head_size)), a_log, g_bias)


def fused_recurrent_kda(*, q, k, v, initial_state, cu_seqlens, ssm_state_indices, **options):
    """The decode kernel. The state after each draft token goes into a separate block."""
    if "g" in options:
        decay = options["g"][0]
    else:
        gate = (options[name] for name in ("A_log", "dt_bias", "lower_bound"))
        decay = _log_decay(options["raw_g"][0], *gate)
    inputs, accepted = (q[0], k[0], v[0], decay, _beta(options)), options.get("num_accepted_tokens")
    output = torch.empty_like(v) if options.get("out") is None else options["out"]
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        blocks = ssm_state_indices[row].reshape(-1).tolist()
        state = initial_state[blocks[0 if accepted is None else accepted[row] - 1]]
        steps = _states(state, *(each[start:stop] for each in inputs))
        for t, step in enumerate(steps):
            output[0, start + t], initial_state[blocks[t]] = step
    return output, initial_state


def fused_recurrent_kda_packed_decode(*, mixed_qkv, state_indices, **options):
    q, k, v = mixed_qkv.view(1, len(mixed_qkv), 3, *options["raw_g"].shape[2:]).unbind(2)
    starts = torch.arange(len(mixed_qkv) + 1)
    return fused_recurrent_kda(
        q=q, k=k, v=v, cu_seqlens=starts, ssm_state_indices=state_indices, **options
    )


def fused_mla_decode_q_concat_kv_cache_insert(
    q_latent, q_rotary, latent, rotary, cache, slots, **_
):
    real, block_tokens = slots >= 0, cache.shape[1]
    rows = torch.cat([latent, rotary.flatten(1)], dim=-1)[real]
    cache[slots[real] // block_tokens, slots[real] % block_tokens] = rows
    return torch.cat([q_latent, q_rotary], dim=-1)


_KERNELS = (
    chunk_kda_with_fused_gate,
    convolution.causal_conv1d_fn,
    convolution.causal_conv1d_update,
    fused_kda_gate,
    fused_mla_decode_q_concat_kv_cache_insert,
    fused_recurrent_kda,
    fused_recurrent_kda_packed_decode,
    gated_delta.gather_initial_states,
    gated_delta.scatter_states,
)


def _lend_kernels(module):
    for kernel in _KERNELS:
        if hasattr(module, kernel.__name__):
            kernel.register_warmup = lambda *args, **kwargs: None
            setattr(module, kernel.__name__, kernel)
    if hasattr(module, "get_mla_prefill_backend"):  # It is built, but never called here.
        module.get_mla_prefill_backend = lambda config: lambda **sizes: None


def _build_for_a_cpu(module):
    """Has the layers run their projections one after another, and fuse none with a collective."""
    module.maybe_init_gemm_rs_ar = module.maybe_init_gemm_rs = lambda *args: False

    def build(wrapped, instance, args, kwargs):
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(torch.device("cpu"))  # A prefill's checkpoints go through it.
        with mock.patch("torch.cuda.Stream", lambda: None):
            return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(module, "KimiLinearModel.__init__", build)


def _as_if_on_a_gpu(wrapped, instance, args, kwargs):
    """Gets past an assertion of the tensors' device. The kernel runs in Triton's interpreter."""
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        return wrapped(*args, **kwargs)


def _index_states_on_a_cpu(module):
    """Each release has one of these two functions for finding a request's state blocks."""
    for owner in (module, *(each for each in vars(module).values() if isinstance(each, type))):
        for name in ("compute_aligned_state_indices", "_mamba_get_block_table_tensor"):
            if name in vars(owner):
                wrapt.wrap_function_wrapper(owner, name, _as_if_on_a_gpu)


def register():
    # These need CUTLASS to be imported, and only launches that a CPU cannot run call them.
    for name in ("ops.dcp_topk_merge.kernels", "specialized_decode.runtime.prefetch"):
        sys.modules[_K3 + name] = mock.Mock(__spec__=None)
    for module in (
        "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn",
        *(_K3 + name for name in ("kda", "mla", "ops.third_party.kda")),
    ):
        wrapt.register_post_import_hook(_lend_kernels, module)
    wrapt.register_post_import_hook(_build_for_a_cpu, _K3 + "model")
    for module in ("vllm.v1.worker.mamba_utils", _K3 + "kda_metadata"):
        wrapt.register_post_import_hook(_index_states_on_a_cpu, module)
