"""What individual architectures need beyond the shrinking that configs.py applies to all."""

import re

# Published configurations have these settings. vLLM reads them, but transformers' defaults do not
# include them.
_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_CONVOLUTIONS = {
    "layer_types": ["conv", "full_attention"] * 2,
    "full_attn_idxs": [1, 3],
    "conv_dim": 128,
    "block_dim": 128,
    "block_auto_adjust_ff_dim": False,
}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "output_gate_type": "sigmoid",
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
# The layout of an indexer's page fixes the size of its keys.
_SPARSE_MLA = _BIASED_ROUTER | {"index_head_dim": 128, "index_topk": 32, "first_k_dense_replace": 2}
# The last two layers read the KV of the two before them.
_SHARED_KV = {
    "layer_types": ["sliding_attention"] + ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_HALF_ROTARY = {
    "rope_parameters.partial_rotary_factor": 0.5,
    "rope_parameters.mrope_section": [2, 3, 3],
}
_GEMMA_VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "position_embedding_size": 64,
}


def _text(settings):
    """The same settings, for the language model inside a multimodal configuration."""
    return {f"text_config.{name}": value for name, value in settings.items()}


# Settings to put into the shrunk configuration. A dotted name, as in `vision_config.patch_size`,
# refers to a nested configuration.
OVERRIDES = {
    "AfmoeForCausalLM": {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "CohereAsrV2ForConditionalGeneration": {
        "alignment_head_config.word_timestamp_layer": 0,
        "alignment_head_config.word_boundary_layer": 1,
    },
    "CohereCompassForConditionalGeneration": {
        "tie_word_embeddings": True,
        "text_config.rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [5, 5, 6],
            }
        },
    },
    "DeepseekV2ForCausalLM": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": _BIASED_ROUTER,
    "DeepseekV32ForCausalLM": _SPARSE_MLA,
    "DeepseekV4ForCausalLM": {
        "head_dim": 512,
        "index_head_dim": 128,
        "o_groups": 2,
        "o_lora_rank": 32,
        "max_position_embeddings": 2048,
    },
    "DiffusionGemmaForBlockDiffusion": _text(
        {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    ),
    "DoryForCausalLM": {
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "sliding_attention",
            "mlp",
        ],
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
    },
    "Dots3NoteForCausalLM": {"per_layer_config": {}, "head_dim": 32},
    "Emu3ForConditionalGeneration": {
        "vocabulary_map": {"<image>": 200},
        "vq_config.base_channels": 32,
    },
    "ErgoForCausalLM": {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "Ernie4_5_VLMoeForConditionalGeneration": _text({"moe_intermediate_size": [64, 32]}),
    "FalconForCausalLM": {"ffn_hidden_size": 512},
    "FalconH1ForCausalLM": {"mamba_d_head": 32},
    "Gemma3nForCausalLM": _SHARED_KV,
    "Gemma3nForConditionalGeneration": _text(_SHARED_KV),
    "Gemma4ForConditionalGeneration": {"vision_config": _GEMMA_VISION},
    "Gemma4UnifiedForConditionalGeneration": {
        "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}
    },
    "Glm4MoeForCausalLM": {"head_dim": 32},
    "Glm4MoeLiteForCausalLM": _BIASED_ROUTER | {"first_k_dense_replace": 1},
    "Glm4vForConditionalGeneration": _text(_HALF_ROTARY),
    "Glm4vMoeForConditionalGeneration": _text({"head_dim": 32, "use_qk_norm": False}),
    "Glm5NextForConditionalGeneration": _text(
        _BIASED_ROUTER
        | {
            "max_position_embeddings": 4096,
            "mhc": True,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
            "num_nextn_predict_layers": 0,
        }
    ),
    "GlmMoeDsaForCausalLM": _SPARSE_MLA,
    "GlmOcrForConditionalGeneration": _text(_HALF_ROTARY),
    "Granite4VisionForConditionalGeneration": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "4/8",
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "GraniteMoeHybridForCausalLM": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "HYV3ForCausalLM": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 64,
        "qk_norm": True,
        "route_norm": True,
    },
    "HrmTextForCausalLM": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "InklingForConditionalGeneration": {"vision_config.n_layers": 4, "vision_config.patch_size": 4},
    "KimiLinearForCausalLM": {"mla_use_nope": True},
    "Lfm2ForCausalLM": _CONVOLUTIONS,
    "Lfm2MoeForCausalLM": {"layer_types": _CONVOLUTIONS["layer_types"]},
    "Lfm2VlForConditionalGeneration": _text(_CONVOLUTIONS),
    "LightOnOCRForConditionalGeneration": {
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": False,
        "image_token_index": 200,
    },
    "LongcatFlashForCausalLM": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
        "num_layers": 2,
    },
    "MiMoV2FlashForCausalLM": {
        "hybrid_layer_pattern": [0, 1, 0, 0],
        "moe_layer_freq": [0, 1, 1, 1],
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 32,
        "swa_head_dim": 32,
        "swa_v_head_dim": 32,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "add_swa_attention_sink_bias": True,
    },
    "MiniCPMOcrForConditionalGeneration": _text({"tie_word_embeddings": True}),
    "MiniMaxM2ForCausalLM": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "Molmo2ForConditionalGeneration": {"adapter_config.vision_feature_layer": [3, 2]},
    "Molmo3ForConditionalGeneration": {"adapter_config.vision_feature_layer": [3, 2]},
    "MossTranscribeDiarizeForConditionalGeneration": {"audio_config.scale_embedding": False},
    "MuseGlimmerForConditionalGeneration": {"out_hidden_size": 512},
    "MuseSparkForConditionalGeneration": {
        "audio_config.hidden_sizes": [32] * 4,
        "text_config.num_shared_experts": 0,
        "out_hidden_size": 512,
    },
    # vLLM supports negative eigenvalues only on GPUs. The key heads must equal the value heads in
    # number, because transformers saves Q, K and V as three parts of equal size.
    "OlmoHybridForCausalLM": {"linear_allow_neg_eigval": False, "linear_num_key_heads": 4},
    "PhiMoEForCausalLM": {"attention_bias": True, "lm_head_bias": True},
    "QianfanOCRForConditionalGeneration": {
        "force_image_size": 448,
        "select_layer": -1,
        "ps_version": "v2",
    },
    "Qwen3ASRForConditionalGeneration": {
        "audio_config.conv_chunksize": 500,
        "audio_config.max_source_positions": 1500,
        "audio_config.output_dim": 128,
    },
    "Qwen3OmniMoeThinkerForConditionalGeneration": {
        "vision_config.image_size": 768,
        "vision_config.apply_vit_abs_pos_embed": True,
    },
    "Qwen3VLMoeForConditionalGeneration": _text({"norm_topk_prob": True}),
    "Qwen4ExpForCausalLM": _INDEXER,
    "Qwen4ExpForConditionalGeneration": _text(_INDEXER),
    "Qwen4MoeForConditionalGeneration": _text({"output_gate_type": "sigmoid"}),
    "VibeVoiceAsrForConditionalGeneration": {
        "acoustic_tokenizer_encoder_config.num_filters": 2,
        "semantic_tokenizer_encoder_config.num_filters": 2,
    },
    "WhisperForConditionalGeneration": {"max_target_positions": 1024},
}
# vLLM fails to build Qwen3's audio tower when audio is off.
_WITH_TOWERS = {"language_model_only": False, "skip_mm_profiling": True}
# Extra arguments for `LLM`, in the starts both with and without ucm-adapt. A few models run only
# in bfloat16.
LAUNCHES = {
    "DeepseekV32ForCausalLM": {"block_size": 64},
    "DeepseekV4ForCausalLM": {"block_size": 256, "max_model_len": 2048},
    "ErgoForCausalLM": {"skip_tokenizer_init": True},
    "Glm5NextForConditionalGeneration": {"block_size": 64, "max_model_len": 4096},
    "GlmMoeDsaForCausalLM": {"block_size": 64},
    "HYV4ForCausalLM": {"block_size": 64},
    "Inkling2ForConditionalGeneration": {"tokenizer_mode": "hf", "dtype": "bfloat16"},
    "InklingForCausalLM": {"tokenizer_mode": "hf", "dtype": "bfloat16"},
    "InklingForConditionalGeneration": {"tokenizer_mode": "hf", "dtype": "bfloat16"},
    # On a CPU, the expert router has one weight under two names. vLLM's check for unloaded weights
    # would report the second name as missing.
    "LagunaForCausalLM": {"model_loader_extra_config": {"enable_weights_track": False}},
    "MiniMaxM3SparseForConditionalGeneration": {"block_size": 128},
    "MuseSparkForConditionalGeneration": {"dtype": "bfloat16"},
    "Qwen3ASRForConditionalGeneration": _WITH_TOWERS,
    "Qwen3OmniMoeThinkerForConditionalGeneration": _WITH_TOWERS,
    "Qwen4ExpForCausalLM": {"dtype": "bfloat16"},
    "Qwen4ExpForConditionalGeneration": {"dtype": "bfloat16"},
    "Qwen4MoeForConditionalGeneration": {"dtype": "bfloat16"},
}
# vLLM loads these architectures' processors even if prompts are only text. Each value is the model
# type under which transformers registers the processor.
PROCESSORS = {
    "AriaForConditionalGeneration": "aria",
    "Emu3ForConditionalGeneration": "emu3",
    "GraniteDoclingForConditionalGeneration": "granite_docling",
    "HunYuanVLForConditionalGeneration": "hunyuan_vl",
    "OmniASRForConditionalGeneration": "omniasr",
    "Qwen3ASRForConditionalGeneration": "qwen3_asr",
    "Qwen3OmniMoeThinkerForConditionalGeneration": "qwen3_omni_moe",
    "VibeVoiceAsrForConditionalGeneration": "vibevoice_asr",
}


def _in_thinker(name):
    """Qwen Omni's "thinker" is published as part of a larger model, so its names have a prefix."""
    return f"thinker.{name}"


def _in_half_layers(name):
    """Give attention and the MLP separate layer numbers, as the published checkpoint does.

    transformers saves the two as one layer. So its `layers.1.mlp` becomes `layers.3.mixer`.
    """
    for half, part, published in (
        (0, "self_attn", "mixer"),
        (0, "lambda_1", "attn_alpha"),
        (1, "mlp", "mixer"),
        (1, "lambda_2", "mlp_alpha"),
    ):
        if found := re.fullmatch(rf"backbone\.layers\.(\d+)\.{part}(.*)", name):
            return f"backbone.layers.{2 * int(found[1]) + half}.{published}{found[2]}"
    return name


def _outside_an_encoder(name):
    return name.replace("language_model.model.encoder.", "language_model.model.")


def _with_usual_norms(name):
    name = name.replace("attention_layer_norm", "input_layernorm")
    return name.replace("feedforward_layer_norm", "post_attention_layernorm")


# Each function turns the name under which transformers saves a weight into the name vLLM reads.
RENAMINGS = {
    "DoryForCausalLM": _in_half_layers,
    "OlmoHybridForCausalLM": _with_usual_norms,
    "QianfanOCRForConditionalGeneration": _outside_an_encoder,
    "Qwen2_5OmniThinkerForConditionalGeneration": _in_thinker,
    "Qwen3OmniMoeThinkerForConditionalGeneration": _in_thinker,
}
# For these architectures, vLLM looks for the weights in a subdirectory of the model.
SUBDIRECTORIES = {"Cosmos3EdgeForConditionalGeneration": "transformer"}
# For these architectures, vLLM expects an expert's matrix with the input dimension first, whereas
# transformers saves it with the input dimension last.
TRANSPOSED_EXPERTS = {"Qwen3VLMoeForConditionalGeneration"}
