"""Saves a tiny model of an architecture, with random weights, as transformers would publish it."""

import os

import safetensors.torch
import tokenizers
import torch
import transformers

from tests.architectures.configs import VOCABULARY, tiny_config
from tests.architectures.listing import model_class
from tests.architectures.overrides import PROCESSORS, RENAMINGS, SUBDIRECTORIES, TRANSPOSED_EXPERTS

_MOST_WEIGHTS = 100_000_000
# Every special token that some processor requires of its tokenizer, such as `image_token`.
_ROLES = """image image_start image_end image_wrapper boi eoi eof audio audio_bos audio_eos video
    vision_bos vision_eos"""


def make_checkpoint(architecture, directory):
    """Write the weights, the configuration and a tokenizer or processor into `directory`."""
    build = model_class(architecture)
    config = tiny_config(architecture, build)
    with torch.device("meta"):
        size = build(config).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights when shrunk")
    torch.manual_seed(0)
    model = build(config)
    for name, parameter in model.named_parameters():
        _randomize(name, parameter.data)
    model.save_pretrained(directory)
    _lay_out_for_vllm(architecture, directory / "model.safetensors")
    model.config.architectures = [architecture]
    model.config.save_pretrained(directory)
    if architecture in PROCESSORS:
        _processor(PROCESSORS[architecture]).save_pretrained(directory)
    else:
        _tokenizer().save_pretrained(directory)


def _lay_out_for_vllm(architecture, file):
    """Rename, transpose or move the saved weights where vLLM expects another form."""
    rename, weights = RENAMINGS.get(architecture, str), {}
    for name, weight in safetensors.torch.load(file.read_bytes()).items():
        transposed = architecture in TRANSPOSED_EXPERTS and ".experts." in name
        weights[rename(name)] = weight.mT.contiguous() if transposed else weight
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    if subdirectory := SUBDIRECTORIES.get(architecture):
        os.renames(file, file.parent / subdirectory / file.name)


def _tokenizer(**special_tokens):
    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), **special_tokens
    )


def _processor(model_type):
    """A multimodal processor with default settings, around the tiny tokenizer."""
    config = transformers.CONFIG_MAPPING[model_type]
    special = {f"{role}_token": f"t{VOCABULARY - 1 - i}" for i, role in enumerate(_ROLES.split())}
    makers = {
        "tokenizer": lambda: _tokenizer(
            unk_token="t0", pad_token="t0", extra_special_tokens=special
        ),
        "image_processor": lambda: transformers.IMAGE_PROCESSOR_MAPPING[config]["pil"](),
        "video_processor": lambda: transformers.VIDEO_PROCESSOR_MAPPING[config]["torchvision"](),
        "feature_extractor": lambda: transformers.FEATURE_EXTRACTOR_MAPPING[config](),
    }
    processor = transformers.PROCESSOR_MAPPING[config]
    return processor(**{part: makers[part]() for part in processor.get_attributes()})


def _randomize(name, weight):
    """Give a parameter larger random values.

    transformers' initial weights are so small that the answer hardly depends on the context, so
    wrong KV would go unnoticed.
    """
    if name.endswith("A_log"):
        # The recurrent state decays slowly, so a wrong state still shows many tokens later.
        weight.uniform_(-7, -5)
    elif name.endswith("dt_bias"):
        weight.uniform_(-1, 0)
    elif weight.dim() > 1:
        weight.normal_(std=weight.shape[-1] ** -0.5)
    elif weight.is_floating_point():
        # A gate that stayed at zero would cancel its layer's output, and hide that layer's KV.
        weight.add_(torch.randn_like(weight), alpha=0.1)
