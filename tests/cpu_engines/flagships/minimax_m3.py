"""MiniMax M3: plain GQA over the few blocks that an indexer chooses for each KV head."""

from tests.cpu_engines.flagships import Flagship
from tests.cpu_engines.flagships.random_checkpoint import prefixed, write_checkpoint

HEAD = 32
IS_SPARSE = [0, 1, 1]  # As in the real model, the first layer attends to everything.
TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "dense_intermediate_size": 128,
    "num_hidden_layers": len(IS_SPARSE),
    "moe_layer_freq": [0] * len(IS_SPARSE),
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 2048,
}
# A token attends to its own block and to one other. So the indexer matters from the third block on.
SPARSE = {
    "use_sparse_attention": True,
    "sparse_attention_freq": IS_SPARSE,
    "sparse_index_dim": HEAD,
    "sparse_block_size": 128,
    "sparse_topk_blocks": 2,
    "sparse_init_block": 0,
    "sparse_local_block": 1,
    "sparse_score_type": "max",
}


def _write(directory, **sizes):
    text = TEXT | sizes
    hidden, inner = text["hidden_size"], text["dense_intermediate_size"]
    heads, kv_heads = text["num_attention_heads"], text["num_key_value_heads"]
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (heads * HEAD, hidden),
        "self_attn.k_proj.weight": (kv_heads * HEAD, hidden),
        "self_attn.v_proj.weight": (kv_heads * HEAD, hidden),
        "self_attn.o_proj.weight": (hidden, heads * HEAD),
        "self_attn.q_norm.weight": (HEAD,),
        "self_attn.k_norm.weight": (HEAD,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    indexer = {
        "self_attn.index_q_proj.weight": (kv_heads * HEAD, hidden),
        "self_attn.index_k_proj.weight": (HEAD, hidden),
        "self_attn.index_q_norm.weight": (HEAD,),
        "self_attn.index_k_norm.weight": (HEAD,),
    }
    table = (text["vocab_size"], hidden)
    shapes = {
        "model.embed_tokens.weight": table,
        "model.norm.weight": (hidden,),
        "lm_head.weight": table,
    }
    for number, is_sparse in enumerate(IS_SPARSE):
        shapes |= prefixed(f"model.layers.{number}", layer | indexer if is_sparse else layer)
    sparse = SPARSE | {"sparse_num_index_heads": kv_heads}
    config = {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m3_vl",
        "dtype": "float32",
        "text_config": text | {"sparse_attention_config": sparse},
    }
    write_checkpoint(directory, config, shapes)


LLM_ARGS = {"block_size": 128, "max_model_len": 2048, "num_gpu_blocks_override": 48}
KINDS = {"minimax m3": Flagship(_write, LLM_ARGS)}
