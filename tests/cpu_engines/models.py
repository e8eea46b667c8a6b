"""Tiny random-weight models, with reference answers from transformers. Nothing is downloaded."""

import copy
import functools
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from tests.cpu_engines.flagships import flagship

VOCABULARY = 256
# In a prompt for the vision model, this token stands for an image, which expands to 16 tokens.
IMAGE_TOKEN = VOCABULARY - 1
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.2,
    "max_position_embeddings": 1024,
}


def _twice(*layer_types):
    """Repeat the layers, so that each of two pipeline-parallel stages has every type of layer."""
    return {"layer_types": [*layer_types] * 2, "num_hidden_layers": 2 * len(layer_types)}


# Maps each kind of test model to transformers' model type and the settings that differ from SIZES.
KINDS = {
    "dense": ("qwen3", {}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    "window only": ("mistral", {"sliding_window": 64}),
    "sliding window": (
        "ministral",
        {
            **_twice("sliding_attention", "full_attention"),
            "sliding_window": 64,
            "architectures": ["MistralForCausalLM"],  # vLLM registers it under this name.
        },
    ),
    "gated delta": (
        "qwen3_next",
        {
            **_twice("linear_attention", "linear_attention", "full_attention"),
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 32,
            "num_experts": 0,
        },
    ),
    "mamba2": (
        "granitemoehybrid",
        {
            **_twice("mamba", "attention"),
            "head_dim": 16,
            "attention_multiplier": 0.25,
            "mamba_n_heads": 4,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
        },
    ),
    "short convolution": (
        "lfm2",
        {
            **_twice("conv", "full_attention"),
            "head_dim": 16,
            "conv_dim": 64,
            "block_dim": 64,
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "mla": (
        "deepseek_v3",
        {
            "num_hidden_layers": 4,
            "first_k_dense_replace": 4,
            "moe_layer_freq": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "kv_lora_rank": 48,
            "head_dim": 16,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 16,
            "v_head_dim": 16,
        },
    ),
    "vision": (
        "llava",
        {
            "text_config": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES},
            "vision_config": {
                "model_type": "clip_vision_model",
                "hidden_size": 64,
                "intermediate_size": 64,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "image_size": 32,
                "patch_size": 8,
            },
            "image_token_index": IMAGE_TOKEN,
            "image_seq_length": 16,
        },
    ),
}


@dataclass
class Answer:
    """The generated tokens, and the log-probability of each."""

    tokens: list[int]
    logprobs: list[float]

    def matches(self, other):
        """Compare log-probabilities too, since wrong KV can leave a tiny model's tokens equal."""
        return self.tokens == other.tokens and self.logprobs == pytest.approx(
            other.logprobs, abs=1e-4
        )


def prompt(length, seed=0):
    return random.Random(seed).choices(range(1, VOCABULARY), k=length)


def _classes(model_type):
    """transformers' configuration class and model class for a model type.

    The Auto classes are avoided, because a vLLM in this process registers its own configurations
    with them.
    """
    config = configuration_auto.CONFIG_MAPPING_NAMES[model_type]
    model = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        or modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]
    )
    return getattr(transformers, config), getattr(transformers, model)


def make_model(directory, kind="dense", **sizes):
    """Write a model of one of the `KINDS` or a flagship, with its tokenizer, in `directory`."""
    torch.manual_seed(0)
    if kind not in KINDS:
        make_tokenizer().save_pretrained(directory)  # A flagship may replace it with its own.
        flagship(kind).write(Path(directory), **sizes)
        return directory
    model_type, overrides = KINDS[kind]
    config_class, model_class = _classes(model_type)
    settings = copy.deepcopy(overrides if kind == "vision" else SIZES | overrides | sizes)
    model = model_class(config_class(**settings))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # The recurrent state decays slowly, so a wrong state still shows many tokens later.
            parameter.data.uniform_(-7, -5)
    model.save_pretrained(directory)
    if "architectures" in overrides:
        model.config.architectures = overrides["architectures"]
        model.config.save_pretrained(directory)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(directory)
    if kind == "vision":
        _processor(tokenizer, model.config).save_pretrained(directory)
        _name_the_tower_as_published(Path(directory, "model.safetensors"))
    return directory


def make_tokenizer():
    """A tokenizer whose words are "t0", "t1" and so on."""
    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def _name_the_tower_as_published(file):
    """Put `vision_model.` back into the tower's names: transformers 5 drops it, vLLM needs it."""
    weights = {
        re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): weight
        for name, weight in safetensors.torch.load(file.read_bytes()).items()
    }
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def _processor(tokenizer, config):
    vision, image_token = config.vision_config, f"t{IMAGE_TOKEN}"
    tokenizer.add_tokens([image_token], special_tokens=True)
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=vision.image_size, crop_size=vision.image_size),
        tokenizer,
        patch_size=vision.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        image_token=image_token,
        num_additional_image_tokens=1,
    )


@functools.cache
def _load(directory):
    _, model_class = _classes(json.loads(Path(directory, "config.json").read_text())["model_type"])
    return model_class.from_pretrained(directory, dtype=torch.float32)


@torch.inference_mode()
def reference(directory, prompt, count, image=None):
    """The greedy answer from transformers, computed without any KV cache."""
    answer, model, inputs = Answer([], []), _load(directory), {}
    if image is not None:
        at = prompt.index(IMAGE_TOKEN)
        prompt = prompt[:at] + [IMAGE_TOKEN] * model.config.image_seq_length + prompt[at + 1 :]
        processor = transformers.CLIPImageProcessor.from_pretrained(directory)
        inputs = processor(image, return_tensors="pt")
    for _ in range(count):
        logits = model(torch.tensor([prompt + answer.tokens]), use_cache=False, **inputs).logits
        logprob, token = logits[0, -1].log_softmax(-1).max(-1)
        answer.tokens.append(token.item())
        answer.logprobs.append(logprob.item())
    return answer


@torch.inference_mode()
def is_greedy_answer(directory, prompt, answer):
    """Whether `answer` is what greedy decoding gives, checked in one forward pass.

    Unlike `answer.matches(reference(...))`, this accepts either token of a near tie.
    """
    tokens = torch.tensor([prompt + answer.tokens[:-1]])
    scores = _load(directory)(tokens, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1)
    chosen = scores[range(len(scores)), answer.tokens].tolist()
    best = scores.max(-1).values.tolist()
    return all(answer.logprobs == pytest.approx(each, abs=1e-4) for each in (chosen, best))
