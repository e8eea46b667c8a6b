"""An attention backend in plain torch for what SGLang's own `torch_native` cannot do.

That is to read a sliding window's pool, to attend to sinks or to an indexer's choice, and to draft
and verify. It runs as `--attention-backend intel_amx`, since those features accept that name.
"""

import torch

from sglang_on_cpu import minimax


def keep_name(attention_hook):
    """SGLang would fall back to `torch_native` on a CPU that lacks AMX."""
    attention_hook._attention_backend_platform_fallbacks = lambda _: {}


def lend_to(module):
    """Replace the backends of the module `intel_amx_backend`."""

    class Backend(_PagedAttention, module.AttentionBackend):
        pass

    class DraftSteps:
        def __init__(self, runner, topk, steps):
            assert topk == 1, "these stand-ins draft a chain, and no tree"
            self.attn_backends = [Backend(runner) for _ in range(steps - 1)]

        def init_forward_metadata(self, batch):
            pass

    module.IntelAMXAttnBackend, module.IntelAMXMultiStepDraftBackend = Backend, DraftSteps


def requests_of(batch, req_to_token):
    """Yields each request's rows in the batch, and the slots of its tokens up to the last of them.

    The batch's own lengths mean something else in each step of speculative decoding.
    """
    written, mode = batch.out_cache_loc, batch.forward_mode
    counts = [len(written) // batch.batch_size] * batch.batch_size
    if not (mode.is_decode() or mode.is_target_verify()):
        counts = batch.extend_seq_lens.tolist()
    end = 0
    for request, count in zip(batch.req_pool_indices.tolist(), counts, strict=True):
        end += count
        slots = req_to_token[request].long()
        yield slice(end - count, end), slots[: (slots == written[end - 1]).nonzero()[0] + 1]


class _PagedAttention:
    def __init__(self, runner):
        super().__init__()
        self.device = runner.device
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool

    def init_forward_metadata(self, batch):
        pass

    def forward_extend(self, q, k, v, layer, forward_batch, save_kv_cache=True, **extras):
        pool, number = self.token_to_kv_pool, layer.layer_id
        keys, values = pool.get_key_buffer(number), pool.get_value_buffer(number)
        if save_kv_cache and k is not None:
            written = self._in_pool(number, forward_batch.out_cache_loc)
            # With latent attention the values are a part of the keys, and so are written twice.
            keys[written], values[written] = k.view(-1, *keys.shape[1:]), v.view_as(values[written])
        if (index_queries := extras.get("idx_q")) is not None:
            index_keys = pool.get_index_k_buffer(number)
            index_keys[written] = extras["idx_k"].to(index_keys.dtype)
        queries = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim)
        outputs = []
        for rows, slots in requests_of(forward_batch, self.req_to_token_pool.req_to_token):
            is_seen = _visible(layer, rows.stop - rows.start, len(slots))
            if (chosen := extras.get("topk_indices")) is not None:
                is_seen &= (chosen[rows, :, None] == torch.arange(len(slots))).any(1)
            if index_queries is not None:
                is_seen &= minimax.chosen_tokens(index_queries[rows], index_keys[slots].float())
            used = is_seen.any(0)
            read = self._in_pool(number, slots[used])
            context = keys[read], values[read], is_seen[:, used], extras.get("sinks")
            outputs.append(_attend(layer, queries[rows], *context).flatten(1))
        return torch.cat(outputs) if index_queries is None else (None, torch.cat(outputs))

    forward_decode = forward_extend

    def _in_pool(self, layer, slots):
        """A sliding window's pool has slots of its own."""
        _, is_in_window = vars(self.token_to_kv_pool).get("layers_mapping", {}).get(layer, (0, 0))
        if is_in_window:
            return self.token_to_kv_pool.translate_loc_from_full_to_swa(slots).long()
        return slots.long()


def _visible(layer, queries, tokens):
    """Says which of the tokens each of the last `queries` attends to."""
    behind = torch.arange(tokens - queries, tokens)[:, None] - torch.arange(tokens)
    is_seen = (behind >= 0) | (layer.attn_type.name == "ENCODER_ONLY")
    if (layer.sliding_window_size or -1) > 0:
        is_seen &= behind <= layer.sliding_window_size
    return is_seen


def _attend(layer, queries, keys, values, is_seen, sinks):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
    scores = torch.einsum("qhc,thc->hqt", queries, keys) * layer.scaling
    scores = scores.masked_fill(~is_seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], -1)
    return torch.einsum("hqt,thc->qhc", scores.softmax(-1)[..., : len(keys)], values)
