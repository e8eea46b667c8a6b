"""Context parallelism and data-parallel attention for SGLang's torch attention backend.

Only the attention is ours. SGLang still divides the tokens, allocates the pages and copies them to
and from its host pools.
"""

import sys
import types

import torch
import wrapt

from sglang_on_cpu import unpinned


def lend_to(backend):
    """Wrap the forward passes of the module `backend`."""
    for name in ("forward_extend", "forward_decode"):
        wrapt.wrap_function_wrapper(backend, f"TorchNativeAttnBackend.{name}", _forward)
    # Data-parallel attention pads a batch with requests of this length.
    backend.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    backend.TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
    unpinned.lend_to(sys.modules[backend.ForwardBatch.__module__])


def keep_out_of(model):
    """Have the MLA layers of the module `model` leave decode context parallelism to the backend."""
    model.DeepseekV2AttentionMLA.dcp_size = property(lambda _: 1, lambda *_: None)
    model.DeepseekV2ForCausalLM.prepare_context_parallel_metadata_for_dcp = lambda *_: None


def allow_on_a_cpu(parallel_state):
    """The module `parallel_state` asks for CUDA only to allow decode context parallelism."""
    parallel_state.is_cuda = lambda: True

    # Older releases register these two operators for CUDA alone.
    def gather(output, tensor, group_name):
        parallel_state._groups[group_name]()._all_gather_into_tensor(output, tensor)

    def scatter(output, tensor, group_name):
        parallel_state._groups[group_name]()._reduce_scatter_tensor(output, tensor)

    parallel_state.reg_all_gather_into_tensor = gather
    parallel_state.reg_reduce_scatter_tensor = scatter


class _TorchWithoutStreams(wrapt.ObjectProxy):
    cuda = types.SimpleNamespace(current_stream=lambda: None)


def gather_without_a_stream(runner):
    """The module `runner` passes a CUDA stream to a gather that does not need one."""
    runner.torch = _TorchWithoutStreams(torch)


def _forward(wrapped, backend, arguments, options):
    from sglang.srt.layers.cp.base import get_cp_strategy
    from sglang.srt.runtime_context import get_parallel

    query, key, value, layer, batch, *rest = arguments
    if get_parallel().attn_dcp_size > 1:
        return _attend_to_divided_latents(backend, query, key, layer, batch, get_parallel())
    if batch.attn_cp_metadata is None or not batch.forward_mode.is_context_parallel_extend():
        return wrapped(*arguments, **options)
    # In prefill context parallelism, a rank has some of the tokens and keeps the KV of all.
    strategy = get_cp_strategy()
    whole = [strategy.gather_kv_cache(each.contiguous(), batch) for each in (query, key, value)]
    return strategy.shard_hidden_states(wrapped(*whole, layer, batch, *rest, **options), batch)


def _attend_to_divided_latents(backend, query, latents, layer, batch, parallel):
    """Of `n` ranks, the rank `slot % n` keeps the token of a slot, in its row `slot // n`."""
    ranks, rank = parallel.attn_dcp_size, parallel.attn_dcp_rank
    rows = backend.token_to_kv_pool.get_key_buffer(layer.layer_id)
    is_own = batch.out_cache_loc % ranks == rank
    rows[batch.out_cache_loc[is_own] // ranks] = latents.view(-1, *rows.shape[1:])[is_own]

    counts = batch.extend_seq_lens.tolist() if batch.forward_mode.is_extend() else 1
    queries = query.view(-1, layer.tp_q_head_num, layer.qk_head_dim).split(counts)
    outputs = []
    for new, request, length in zip(queries, batch.req_pool_indices, batch.seq_lens, strict=True):
        slots = backend.req_to_token_pool.req_to_token[request, :length]
        keys = torch.where((slots % ranks == rank)[:, None], rows[slots // ranks, 0], 0)
        torch.distributed.all_reduce(keys, group=parallel.dcp_group.cpu_group)
        is_later = torch.ones(len(new), len(keys), dtype=torch.bool).triu(len(keys) - len(new) + 1)
        scores = (new @ keys.T * layer.scaling).masked_fill(is_later[:, None], -torch.inf)
        outputs.append(scores.softmax(-1) @ keys[:, : layer.v_head_dim])
    return torch.cat(outputs).flatten(1)
