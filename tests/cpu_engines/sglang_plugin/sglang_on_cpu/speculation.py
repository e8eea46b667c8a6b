"""The kernels of speculative decoding in plain torch, for a draft that proposes one chain.

A random draft is hardly ever right, so its acceptance cannot show a test whether its KV is. These
kernels log what it proposes.
"""

import ctypes

import torch
import wrapt


def lend_to(module):
    """Replace those of these kernels that `module` has imported, under any prefix."""
    for name, kernel in _KERNELS.items():
        vars(module).update({each: kernel for each in vars(module) if each.endswith(name)})


def keep_draft_layer_dense(model):
    """SGLang gives DeepSeek's draft layer experts even in a model that has none."""
    torch.cuda.synchronize = lambda *_: None  # it calls this as it lends the draft its embeddings
    wrapt.wrap_function_wrapper(
        model,
        "DeepseekV2DecoderLayer._is_layer_sparse",
        lambda is_sparse, _, arguments, named: is_sparse(*arguments, **named | {"is_nextn": False}),
    )


def log_proposals(candidates):
    """A request's first candidate is the token that the model itself chose last."""
    for proposed in candidates:
        print(f"the draft proposes {proposed[1:].tolist()}", flush=True)


def _record_slots(requests, req_to_token, starts, ends, slots, *_):
    pieces = slots[: (ends - starts).sum()].split((ends - starts).tolist())
    for request, start, piece in zip(requests, starts, pieces, strict=True):
        req_to_token[request, start : start + len(piece)] = piece


def _assign_extend_slots(requests, req_to_token, starts, ends, slots, *_):
    spans = zip(requests, starts, ends, strict=True)
    found = torch.cat([req_to_token[request, start:end] for request, start, end in spans])
    slots[: len(found)] = found


def _assign_draft_slots(requests, req_to_token, lengths, slots, _, topk, steps):
    _assign_extend_slots(requests, req_to_token, lengths, lengths + topk * steps, slots)


def _build_chain(
    _, __, lengths, mask, positions, rows, children, siblings, topk, steps, count, *___
):
    positions.copy_((lengths[:, None] + torch.arange(count)).flatten())
    rows.copy_(torch.arange(rows.numel()).view_as(rows))
    children[:, :-1] = torch.arange(1, count)


def _verify_chain(predicts, accept_index, accept_token_num, candidates, target_predict, **_):
    log_proposals(candidates)
    count = candidates.shape[1]
    for request, (proposed, right) in enumerate(zip(candidates, target_predict, strict=True)):
        accepted = int((proposed[1:] == right[:-1]).cumprod(0).sum())
        rows = torch.arange(accepted + 1) + request * count
        predicts[rows] = right[: accepted + 1].to(predicts.dtype)
        accept_index[request, : accepted + 1], accept_token_num[request] = rows, accepted


def _fill_bonus_tokens(accepted, lengths, bonus, stride):
    bonus.copy_(accepted.view(-1, stride)[torch.arange(len(lengths)), lengths.long() - 1])


def _move_tokens(layers, strides, targets, sources):
    for address, size in zip(layers.tolist(), strides.tolist(), strict=True):
        tokens = [ctypes.string_at(address + source * size, size) for source in sources.tolist()]
        for target, token in zip(targets.tolist(), tokens, strict=True):
            ctypes.memmove(address + target * size, token, size)


_KERNELS = {
    "assign_req_to_token_pool_cpu": _record_slots,
    "copy_all_layer_kv_cache_cpu": _move_tokens,
    "assign_extend_cache_locs_cpu": _assign_extend_slots,
    "assign_draft_cache_locs_contiguous_cpu": _assign_draft_slots,
    "build_tree_kernel_efficient_cpu": _build_chain,
    "verify_tree_greedy_cpu": _verify_chain,
    "fill_bonus_tokens_cpu": _fill_bonus_tokens,
}
