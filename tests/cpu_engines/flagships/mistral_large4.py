"""Mistral Large 4: sparse MLA whose layers can share another layer's KV, its top k, or both."""

from tests.cpu_engines.flagships import Flagship
from tests.cpu_engines.flagships.deepseek_v32 import LLM_ARGS
from tests.cpu_engines.flagships.random_checkpoint import prefixed, write_checkpoint

HIDDEN, INNER, HEADS, INDEX_HEADS = 64, 128, 4, 4
LATENT, ROTARY, PLAIN, INDEX_KEY = 512, 64, 16, 128
# For each layer: the layer whose KV it reads, whether it has an indexer, and whether it has RoPE.
LAYERS = [(0, True, True), (0, False, True), (0, True, True), (3, False, False)]
PARAMS = {
    "dim": HIDDEN,
    "hidden_dim": INNER,
    "n_layers": len(LAYERS),
    "n_heads": HEADS,
    "n_kv_heads": HEADS,
    "vocab_size": 256,
    "norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "rope_theta": 10000.0,
    "yarn": {"factor": 4, "original_max_position_embeddings": 256, "apply_scale": False},
    "q_lora_rank": None,
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROTARY,
    "qk_nope_head_dim": PLAIN,
    "v_head_dim": PLAIN,
    "nope": ",".join("rope" if has_rope else "nope" for *_, has_rope in LAYERS),
    "kv_sharing": {"source_layers_str": ",".join(str(source) for source, *_ in LAYERS)},
    "dsa": {
        "topk": 32,
        "n_heads": INDEX_HEADS,
        "head_dim": INDEX_KEY,
        "norm_eps": 1e-6,
        "ssmax_scaling": False,
        "sharing": ",".join("full" if has_indexer else "shared" for _, has_indexer, _ in LAYERS),
    },
    # vLLM knows the model by its shared expert, but no layer here has experts.
    "moe": {"num_experts": 4, "num_shared_experts": 1, "first_k_dense_replace": len(LAYERS)},
}


def _layer(has_kv, has_indexer, has_rope):
    key = PLAIN if has_rope else PLAIN + ROTARY
    shapes = {
        "attention_norm.weight": (HIDDEN,),
        "attention.wq.weight": (HEADS * (PLAIN + ROTARY), HIDDEN),
        "attention.wkv_b.weight": (HEADS * (key + PLAIN), LATENT),
        "attention.wo.weight": (HIDDEN, HEADS * PLAIN),
        "ffn_norm.weight": (HIDDEN,),
        "feed_forward.w1.weight": (INNER, HIDDEN),
        "feed_forward.w2.weight": (HIDDEN, INNER),
        "feed_forward.w3.weight": (INNER, HIDDEN),
    }
    if has_kv:
        shapes["attention.wkv_a_with_mqa.weight"] = (LATENT + ROTARY * has_rope, HIDDEN)
        shapes["attention.kv_a_norm.weight"] = (LATENT,)
    if has_indexer:
        indexer = {
            "q_input_norm.weight": (HIDDEN,),
            "q_input_norm.bias": (HIDDEN,),
            "wq_b.weight": (INDEX_HEADS * INDEX_KEY, HIDDEN),
            "wk.weight": (INDEX_KEY, HIDDEN),
            "k_norm.weight": (INDEX_KEY,),
            "k_norm.bias": (INDEX_KEY,),
            "weights_proj.weight": (INDEX_HEADS, HIDDEN),
        }
        shapes |= prefixed("attention.indexer", indexer)
    return shapes


def _write(directory):
    table = (PARAMS["vocab_size"], HIDDEN)
    shapes = {"tok_embeddings.weight": table, "norm.weight": (HIDDEN,), "output.weight": table}
    for number, (source, has_indexer, has_rope) in enumerate(LAYERS):
        shapes |= prefixed(f"layers.{number}", _layer(source == number, has_indexer, has_rope))
    write_checkpoint(directory, PARAMS, shapes, ("params.json", "consolidated.safetensors"))


KINDS = {"mistral large 4": Flagship(_write, LLM_ARGS)}
