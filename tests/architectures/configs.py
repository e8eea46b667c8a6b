"""Shrinks an architecture's default configuration to that of a tiny model.

Most architectures use the same names for their sizes, so one table of names serves them all.
overrides.py has the exceptions.
"""

import copy
import dataclasses
import inspect
import zlib

from transformers import PreTrainedConfig

from tests.architectures.overrides import OVERRIDES

VOCABULARY = 256
CONTEXT = 1024
# Every prompt is longer than WINDOW, and the stored prompt is longer than TRAINED_LENGTH.
WINDOW = 32
TRAINED_LENGTH = 64
LAYERS = 4

_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "num_layers",
    "depth",
    "encoder_layers",
    "decoder_layers",
)
# In these two tables, each key is the largest value allowed for the settings named beside it.
_LENGTHS = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    CONTEXT: "max_position_embeddings n_positions model_max_length",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size local_attention",
    TRAINED_LENGTH: "original_max_position_embeddings floor_scale log_scaling_n_floor",
}
_WIDTHS = {
    128: """hidden_size n_embd d_model embed_dim hidden_dim word_embed_proj_dim mamba_d_ssm
        out_hidden_size text_hidden_size projection_dim projector_hidden_size
        audio_hidden_size vision_hidden_size""",
    64: """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim
        shared_intermediate_size shared_experts_intermediate_size ffn_hidden_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size intermediate_size_mlp
        dense_intermediate_size first_dense_intermediate_size share_expert_dim moe_hidden_size
        encoder_ffn_dim decoder_ffn_dim alignment_intermediate_size merged_hidden_size
        adapter_in_dim adapter_out_dim projection_hidden_dim projection_intermediate_size
        projector_input_dim projector_output_dim downsample_hidden_size""",
    32: """head_dim swa_head_dim global_head_dim query_pre_attn_scalar q_lora_rank kv_lora_rank
        qk_head_dim v_head_dim index_head_dim mamba_head_dim mamba_d_head mamba_headdim
        hidden_size_per_layer_input router_hidden_size""",
    16: """qk_nope_head_dim qk_rope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim chunk_size mamba_chunk_size laurel_rank adapter_rank hc_lowrank""",
    8: "mamba_d_state ssm_state_size state_size",
    4: """num_attention_heads n_head num_heads swa_num_attention_heads encoder_attention_heads
        decoder_attention_heads num_sliding_attention_heads mamba_n_heads mamba_num_heads
        n_mamba_heads linear_num_value_heads linear_num_heads index_n_heads num_experts
        num_attention_heads_per_layer num_local_experts n_routed_experts moe_num_experts""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk zero_expert_num max_window_layers""",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers mamba_expand expand",
    0: "num_nextn_predict_layers",
}
SIZES = dict.fromkeys(_DEPTHS, LAYERS) | {
    name: size for size, names in (*_LENGTHS.items(), *_WIDTHS.items()) for name in names.split()
}


def tiny_config(architecture, model_class):
    """The shrunk configuration, with the architecture's overrides applied."""
    has_sections = "mrope_section" in inspect.getsource(inspect.getmodule(model_class))
    settings = _shrunk(model_class.config_class(), has_sections)
    for path, value in OVERRIDES.get(architecture, {}).items():
        *parts, name = path.split(".")
        section = settings
        for part in parts:
            section = section[part]
        section[name] = copy.deepcopy(value)
    return model_class.config_class(**settings)


def _shrunk(config, has_sections):
    """The shrunk settings, as keyword arguments for the configuration's class.

    A setting that is turned off, or is already small, keeps its value. `has_sections` is true if
    the model uses multimodal RoPE, whose `mrope_section` has to fit the new head size.
    """
    defaults = config.to_dict()
    settings, depth = {}, next((defaults[name] for name in _DEPTHS if name in defaults), None)
    by_layer = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, list) and len(value) == depth and depth > LAYERS
    }
    numberings = [name for name, value in by_layer.items() if value == list(range(depth))]
    kept = _varied_layers(value for name, value in by_layer.items() if name not in numberings)
    for name, value in defaults.items():
        if name in config.sub_configs and isinstance(getattr(config, name), PreTrainedConfig):
            settings[name] = _shrunk(getattr(config, name), has_sections)
        elif name in numberings:
            settings[name] = list(range(len(kept)))
        elif name in by_layer:
            settings[name] = [_smaller(name, value[layer]) for layer in kept]
        elif name in _DEPTHS and by_layer:
            settings[name] = len(kept)
        elif name == "rope_parameters" and value:
            settings[name] = _shrunk_rope(value)
        else:
            settings[name] = _smaller(name, value)
    heads = defaults.get("num_attention_heads")
    if heads and defaults.get("num_key_value_heads", 0) in (heads, None):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "head_dim" in defaults and defaults["head_dim"] is None:
        settings["head_dim"] = SIZES["head_dim"]
    if (
        defaults.get("qk_rope_head_dim")
        and defaults.get("head_dim") == defaults["qk_rope_head_dim"]
    ):
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if has_sections and "vocab_size" in settings and settings.get("rope_parameters"):
        _fit_rope_sections(settings)
    if own := defaults.get("per_layer_config"):
        own = {int(layer): sizes for layer, sizes in own.items()}
        settings["per_layer_config"] = {
            new: {name: size * settings[name] // defaults[name] for name, size in own[old].items()}
            for new, old in enumerate(kept)
            if old in own
        }
    # Pass only the constructor's own fields. The class derives its other attributes from them.
    given = {
        "model_type",
        "per_layer_config",
        *(field.name for field in dataclasses.fields(config)),
    }
    given |= {config.attribute_map.get(name, name) for name in given}
    return {name: value for name, value in settings.items() if name in given}


def _smaller(name, value):
    """One setting's value, capped by `SIZES`. A token id is moved into the tiny vocabulary."""
    if type(value) is not int:
        return value
    if name.endswith(("_id", "_token_index")) and value >= VOCABULARY:
        # Put special tokens in the upper half of the vocabulary, which no prompt uses.
        return VOCABULARY // 2 + zlib.crc32(name.encode()) % (VOCABULARY // 2)
    return min(value, SIZES.get(name, value))


def _varied_layers(settings_by_layer):
    """The indices of the layers to keep.

    They are the first layer of each kind and the last layer. If those are fewer than `LAYERS`, the
    earliest other layers are added.
    """
    kinds = [repr(kind) for kind in zip(*settings_by_layer, strict=True)]
    if not kinds:
        return range(LAYERS)
    layers = {kinds.index(kind) for kind in kinds} | {len(kinds) - 1}
    for layer in range(len(kinds)):
        if len(layers) < LAYERS:
            layers.add(layer)
    return sorted(layers)


def _shrunk_rope(parameters):
    rope = {
        name: _shrunk_rope(value) if isinstance(value, dict) else value
        for name, value in parameters.items()
    }
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = TRAINED_LENGTH
        rope["factor"] = CONTEXT / TRAINED_LENGTH
    return rope


def _fit_rope_sections(settings):
    """Divide a shrunk head's RoPE frequencies among time, height and width."""
    rope = settings["rope_parameters"]
    head = settings.get("qk_rope_head_dim") or settings.get("head_dim")
    head = head or settings["hidden_size"] // settings["num_attention_heads"]
    frequencies = int(head * rope.get("partial_rotary_factor", 1)) // 2
    third = frequencies // 3
    rope["mrope_section"] = [third, third, frequencies - 2 * third]
