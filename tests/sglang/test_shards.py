"""What two ranks store, and what they load when their shards differ."""

import pytest
from sglang.srt.configs.model_config import ModelConfig

from tests.block_files import block_files, chunk_file, forge_zeroed_kv, shard_of
from tests.cpu_engines.models import make_model, prompt
from tests.scenarios.asking import ask, hit
from tests.sglang.launching import serve
from tests.sglang.stored_layout import assert_describes_the_models_kv
from ucm_adapt.sglang.startup.rank_pools import is_quantized_as_loaded

pytestmark = pytest.mark.full

PROMPT = prompt(700)
# On a CPU, SGLang pads a model's KV heads to the number of ranks. On a GPU it copies them.
AS_ON_A_GPU = """\
import wrapt

@wrapt.when_imported("sglang.srt.configs.update_config")
def copy_heads(module):
    module.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
"""


def serve_two_ranks(model, store, env=()):
    return serve(model, store, "--page-size", 1, ranks=2, env=env, chunk_tokens=None)


def test_a_head_that_both_ranks_hold_is_written_once_and_loaded_by_both(store, tmp_path):
    model = make_model(tmp_path / "model", num_key_value_heads=1)
    (tmp_path / "sitecustomize.py").write_text(AS_ON_A_GPU)
    with serve_two_ranks(model, store, {"PYTHONPATH": str(tmp_path)}) as server:
        server.ask(PROMPT, 1)
        server.flush()
        assert list(map(shard_of, block_files(store))) == [0] * 4
        assert server.transferred("save")[0] == len(PROMPT)
        assert_describes_the_models_kv(block_files(store), model, PROMPT)
        hit(server, model, prompt(700, 1))  # this overwrites the host pages that PROMPT had
        assert hit(server, model, PROMPT) == len(PROMPT) - 1


def test_the_ranks_agree_on_a_hit_that_ends_inside_one_ranks_chunk(model, store):
    with serve_two_ranks(model, store) as server:
        server.ask(PROMPT, 1)
        server.flush()
        assert_describes_the_models_kv(block_files(store), model, PROMPT)
        server.ask(PROMPT[:403], 1)
        server.flush()
        chunk_file(store, PROMPT[:512], shard=1).unlink()
        assert hit(server, model, PROMPT) == 403
        server.flush()
        assert hit(server, model, PROMPT) == len(PROMPT) - 1
        server.flush()
        forge_zeroed_kv(chunk_file(store, PROMPT[:512], shard=1))
        assert ask(server, model, PROMPT) == (False, len(PROMPT) - 1)


def test_only_weights_that_sglang_quantises_itself_keep_a_head_from_being_shared(model):
    """No quantised kernel runs on a CPU, so this starts no server."""
    config = ModelConfig(str(model))
    assert not is_quantized_as_loaded(config)
    config.quantization = "fp8"
    assert is_quantized_as_loaded(config)
    config.hf_config.quantization_config = {"quant_method": "fp8"}
    assert not is_quantized_as_loaded(config)
