"""DeepSeek V3.2 and GLM-5: MLA over the few tokens that an indexer chooses from its own cache."""

import functools

from tests.cpu_engines.flagships import Flagship
from tests.cpu_engines.flagships.random_checkpoint import prefixed, write_checkpoint

# The latent, the rotary channels and the indexer's keys have their real sizes, which the page
# layouts fix. `index_topk` is well below a prompt's length, so that the indexer's cache matters.
DEEPSEEK_V32 = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "float32",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 5,  # No layer has experts, not even the one that drafts.
    "moe_layer_freq": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk": 32,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
}
# Every second layer has no indexer, and attends to the tokens that the layer before it chose.
GLM_5 = DEEPSEEK_V32 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "index_topk_pattern": "FSFS",
    "indexer_rope_interleave": True,
}


def _layer(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads, value = config["num_attention_heads"], config["v_head_dim"]
    query_rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    index_heads, index_key = config["index_n_heads"], config["index_head_dim"]
    return {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_a_proj.weight": (query_rank, hidden),
        "self_attn.q_a_layernorm.weight": (query_rank,),
        "self_attn.q_b_proj.weight": (heads * (plain + rotary), query_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (latent + rotary, hidden),
        "self_attn.kv_a_layernorm.weight": (latent,),
        "self_attn.kv_b_proj.weight": (heads * (plain + value), latent),
        "self_attn.o_proj.weight": (hidden, heads * value),
        "self_attn.indexer.wq_b.weight": (index_heads * index_key, query_rank),
        "self_attn.indexer.wk.weight": (index_key, hidden),
        "self_attn.indexer.k_norm.weight": (index_key,),
        "self_attn.indexer.k_norm.bias": (index_key,),
        "self_attn.indexer.weights_proj.weight": (index_heads, hidden),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }


def _write(config, directory, **sizes):
    config = config | sizes
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table = (config["vocab_size"], hidden)
    shapes = {
        "model.embed_tokens.weight": table,
        "model.norm.weight": (hidden,),
        "lm_head.weight": table,
    }
    draft = {
        "embed_tokens.weight": table,
        "enorm.weight": (hidden,),
        "hnorm.weight": (hidden,),
        "eh_proj.weight": (hidden, 2 * hidden),
        "shared_head.norm.weight": (hidden,),
        "shared_head.head.weight": table,
    }
    for number in range(layers + config["num_nextn_predict_layers"]):
        layer = _layer(config) if number < layers else _layer(config) | draft
        if config.get("index_topk_pattern", "")[number : number + 1] == "S":
            layer = {name: shape for name, shape in layer.items() if ".indexer." not in name}
        shapes |= prefixed(f"model.layers.{number}", layer)
    write_checkpoint(directory, config, shapes)


# With sparse MLA, vLLM turns "fp8" into the packed type `fp8_ds_mla`. The pool is small, because
# such blocks are large.
LLM_ARGS = {"block_size": 64, "kv_cache_dtype": "fp8", "num_gpu_blocks_override": 48}
KINDS = {
    "deepseek v3.2": Flagship(functools.partial(_write, DEEPSEEK_V32), LLM_ARGS),
    "glm-5": Flagship(functools.partial(_write, GLM_5), LLM_ARGS),
}
