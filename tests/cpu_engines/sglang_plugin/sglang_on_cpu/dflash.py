"""Lets DFlash run on a CPU. SGLang has a path in plain torch, but allows only accelerators."""

from unittest import mock

import torch
import wrapt

from sglang_on_cpu import speculation


class _OnAGpu(wrapt.ObjectProxy):
    """The server's arguments, with another device."""

    device = "cuda"


def allow_on_a_cpu(hook):
    handle = hook._handle_dflash

    def handle_as_on_a_gpu(arguments):
        view_of = hook.resolving_view
        with mock.patch.object(hook, "resolving_view", lambda each: _OnAGpu(view_of(each))):
            handle(arguments)

    hook._handle_dflash = handle_as_on_a_gpu
    hook._resolve_dflash_draft_attention_backend = lambda _: None


def allow_our_backend(common):
    common.DRAFT_ATTENTION_BACKEND_CHOICES = ["intel_amx"]


def keep_float32(model):
    """Some releases hand the draft its embeddings as bfloat16, whatever its own type."""

    def forward(wrapped, _, arguments, named):
        if named.get("input_embeds") is not None:
            named["input_embeds"] = named["input_embeds"].float()
        return wrapped(*arguments, **named)

    wrapt.wrap_function_wrapper(model, "DFlashDraftModel.forward", forward)


def lend_to(worker):
    """Log the draft's proposals, and skip what only a GPU's allocator has to be told."""
    torch.Tensor.record_stream = lambda *_: None
    verify = worker.compute_dflash_correct_drafts_and_bonus

    def log_and_verify(*, candidates, **rest):
        speculation.log_proposals(candidates)
        return verify(candidates=candidates, **rest)

    worker.compute_dflash_correct_drafts_and_bonus = log_and_verify
