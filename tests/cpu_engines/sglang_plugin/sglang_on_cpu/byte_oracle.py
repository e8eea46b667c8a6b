"""A stand-in for DeepSeek V4 and V4.1, whose models are nearly all GPU kernels.

SGLang's scheduler, radix tree and pools stay the real ones. The oracle fills each page of each pool
with bytes that depend on all earlier tokens. It answers from a hash of all that the real model
would read, so one wrong byte changes its answer.
"""

import hashlib
import os

import torch

from sglang_on_cpu.paged_attention import requests_of

SWITCH = "SGLANG_ON_CPU_BYTE_ORACLE"
_INDEXER_PAGE = 64  # in compressed tokens


def register(registry):
    if os.environ.get(SWITCH):
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

        registry.ModelRegistry.models["DeepseekV4ForCausalLM"] = DeepseekV4ForCausalLM
        ATTENTION_BACKENDS["dsv4"] = ATTENTION_BACKENDS["intel_amx"]


class DeepseekV4ForCausalLM(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        self.config = config
        self.weight = torch.nn.Parameter(torch.ones(1))
        # What each token of an unfinished page has seen, by its slot. A hit never ends in those.
        self._seen = {}

    def load_weights(self, weights):
        pass

    def forward(self, input_ids, positions, forward_batch, **_):
        from sglang.srt.layers.logits_processor import LogitsProcessorOutput
        from sglang.srt.model_executor.forward_context import get_attn_backend

        backend, logits = get_attn_backend(), []
        for rows, slots in requests_of(forward_batch, backend.req_to_token_pool.req_to_token):
            for position, token in zip(
                positions[rows].tolist(), input_ids[rows].tolist(), strict=True
            ):
                seen = self._step(backend.token_to_kv_pool, slots[: position + 1], token)
            logits.append(torch.randn(self.config.vocab_size, generator=_generator(seen)))
        return LogitsProcessorOutput(next_token_logits=torch.stack(logits))

    def _step(self, pool, slots, token):
        """Takes in the token in the last of `slots`, and returns a hash of all that it has seen."""
        size = pool.page_size
        if (len(slots) - 1) % size:
            before = self._seen[int(slots[-2])]
        else:
            pages = self._pages(pool, slots[:-1:size]) if len(slots) > 1 else []
            before = b"".join(page.numpy().tobytes() for page in pages)
        seen = self._seen[int(slots[-1])] = hashlib.sha256(before + b"%d" % token).digest()
        if len(slots) % size == 0:
            generator = _generator(seen)
            for page in self._pages(pool, slots[-size:][:1]):
                page.random_(generator=generator)
        return seen

    def _pages(self, pool, firsts):
        """Yields the bytes of the pages that start at these slots. A window has only the last."""
        pages = (firsts // pool.page_size).tolist()
        last = int(pool.translate_loc_from_full_to_swa(firsts[-1:])) // pool.page_size
        for layer, ratio in enumerate(self.config.compress_ratios[: self.config.num_hidden_layers]):
            yield pool.get_swa_raw_buffer(layer)[last].view(torch.uint8)
            if ratio == 4:
                for get in (pool.get_attention_compress_states, pool.get_indexer_compress_states):
                    ring, states = get(layer).ring_size, get(layer).kv_score_buffer.kv_score
                    yield states[last * ring : (last + 1) * ring].view(torch.uint8)
            for page in pages if ratio else ():
                yield pool.get_extra_key_buffer(layer)[page].view(torch.uint8)
                if ratio != 128:
                    keys = pool.get_index_k_with_scale_buffer(layer)
                    rows = pool.page_size // ratio // _INDEXER_PAGE
                    yield keys[page * rows : (page + 1) * rows].view(torch.uint8)


def _generator(digest):
    return torch.Generator().manual_seed(int.from_bytes(digest[:7], "little"))
