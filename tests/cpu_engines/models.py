"""Tiny random-weight models, with reference answers from transformers. Nothing is downloaded."""

import functools
from dataclasses import dataclass

import pytest
import tokenizers
import torch
import transformers

VOCABULARY = 256
KINDS = {
    "dense": ("qwen3", {}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    "sliding window": ("mistral", {"sliding_window": 64}),
}


@dataclass
class Answer:
    tokens: list[int]
    logprobs: list[float]

    def matches(self, other):
        """A tiny model's greedy tokens can survive wrong KV; its log-probabilities cannot."""
        return self.tokens == other.tokens and self.logprobs == pytest.approx(
            other.logprobs, abs=1e-4
        )


def make_model(directory, kind="dense"):
    model_type, overrides = KINDS[kind]
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.2,
        max_position_embeddings=1024,
        **overrides,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(directory)
    return directory


@functools.cache
def _load(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


@torch.inference_mode()
def reference(directory, prompt, count):
    """The greedy answer, computed with no KV cache of any kind."""
    answer = Answer([], [])
    for _ in range(count):
        logits = _load(directory)(torch.tensor([prompt + answer.tokens]), use_cache=False).logits
        logprob, token = logits[0, -1].log_softmax(-1).max(-1)
        answer.tokens.append(token.item())
        answer.logprobs.append(logprob.item())
    return answer
