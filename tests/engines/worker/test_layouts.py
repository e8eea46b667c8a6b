"""A real engine's chunks can be decoded with nothing but the layout in their headers."""

import json

import pytest
import torch
import transformers
from vllm import envs
from vllm.v1.attention.backends import utils

from tests.block_files import block_files
from tests.cpu_engines.drafts import make_draft
from tests.cpu_engines.models import make_model, prompt
from tests.cpu_engines.server import Server, connector
from tests.engines.support.gpu_backends import backend
from tests.engines.support.llm import running_llm
from tests.layouts import Key, read_chunk, reference_kv, stored_kv
from tests.scenarios.asking import hit
from tests.waiting import until
from ucm_adapt.vllm.worker import contents

# A whole chunk of two blocks, and a tail of one.
BLOCK, SETTINGS = 16, {"chunk_tokens": 32}
STORED = 3 * BLOCK
PROMPT = prompt(STORED + 5)
# The older releases know only the first two, as NHD and HND.
ORDERS = ("NHD", "HND", "LHBNC", "BLHNC", "BLNHC", "BHLNC")


@pytest.fixture
def our_backend(monkeypatch):
    """The test platform's backends have FlashAttention's and FlashMLA's order of channels."""
    monkeypatch.setattr(contents, "PLAIN_BACKENDS", {"CUSTOM"})


def save(model, store, **options):
    """Stores the prompt, and returns each layer's tensor as `[blocks, heads, tokens, channels]`."""
    with running_llm(model, store, SETTINGS, **options) as engine:
        engine.ask(PROMPT, 1)
        layers = engine.core.vllm_config.compilation_config.static_forward_context
        tensors = {name: layer.kv_cache for name, layer in layers.items() if "attn" in name}
        return {name: (t if t.dim() == 4 else t[:, None]).clone() for name, t in tensors.items()}


def assert_is_the_models_kv(found, model, tokens=PROMPT[:STORED], tolerance=1e-4):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = reference_kv(loaded, tokens)
    assert found.keys() == expected.keys() != set()
    for key, values in expected.items():
        torch.testing.assert_close(found[key], values, atol=tolerance, rtol=tolerance)


def is_in(tensor, head, *columns):
    """Whether each stored block, with these columns side by side, is a block of the tensor."""
    blocks = torch.cat(columns, dim=-1).split(BLOCK)
    return len(blocks) == 3 and all((tensor[:, head] == b).flatten(1).all(1).any() for b in blocks)


@pytest.fixture(
    params=[*ORDERS[:2], *(pytest.param(each, marks=pytest.mark.full) for each in ORDERS[2:])]
)
def order(request, monkeypatch):
    """Asks vLLM for a physical order. The older releases remember the first that they read."""
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", request.param)
    envs.disable_envs_cache()  # An earlier test's engine may have frozen the variables.
    try:
        requested = envs.VLLM_KV_CACHE_LAYOUT
    except ValueError:
        pytest.skip("this release has no such order")
    forget = getattr(getattr(utils, "get_kv_cache_layout", None), "cache_clear", lambda: None)
    forget()
    yield requested
    forget()


def test_each_physical_order_decodes_to_the_engines_tensors(model, store, order):
    with backend("FLASH_ATTN"):
        tensors = save(model, store, dtype="bfloat16")
    found = stored_kv(block_files(store))
    for layer, tensor in enumerate(tensors.values()):
        for head in range(2):
            assert is_in(
                tensor, head, *(found[Key(layer, head, kind)] for kind in ("key", "value"))
            )
    (array,) = json.loads(read_chunk(block_files(store)[0])[0])["arrays"]
    axes = [name for name, _ in array["axes"]]
    assert (axes.index("token") < axes.index("head")) == ("NH" in order)


@pytest.mark.usefixtures("our_backend")
def test_a_hybrids_attention_layers_keep_their_indices_and_its_states_are_opaque(
    model_of, store, patched
):
    model = model_of("short convolution")
    save(model, store)
    found = stored_kv(block_files(store))
    assert {key.layer for key in found} == {1, 3}
    assert_is_the_models_kv(found, model)
    assert {bool(read_chunk(path)[0]) for path in block_files(store)} == {True, False}


@pytest.mark.usefixtures("our_backend")
def test_mla_has_one_head_of_latent_and_rotary_channels(model_of, store):
    tensors, found = save(model_of("mla"), store), stored_kv(block_files(store))
    for layer, tensor in enumerate(tensors.values()):
        latent, rotary = (found.pop(Key(layer, 0, kind)) for kind in ("latent", "rotary"))
        assert (latent.shape[1], rotary.shape[1]) == (48, 16) and is_in(tensor, 0, latent, rotary)
    assert found == {}


@pytest.mark.full
@pytest.mark.usefixtures("our_backend")
def test_fp8_is_named_although_its_tensors_hold_bytes(model, store):
    tensor, *_ = save(model, store, kv_cache_dtype="fp8").values()
    found = stored_kv(block_files(store))
    rows = (found[Key(0, 1, kind)] for kind in ("key", "value"))
    assert is_in(tensor.view(torch.float8_e4m3fn).float(), 1, *rows)


@pytest.mark.full
@pytest.mark.usefixtures("our_backend")
def test_a_drafts_layer_is_told_from_the_models(model, store, tmp_path):
    *_, tensor = save(model, store, speculative_config=make_draft(tmp_path / "d", model)).values()
    found = stored_kv(block_files(store))
    assert is_in(tensor, 1, *(found[Key(0, 1, kind, draft=True)] for kind in ("key", "value")))
    assert_is_the_models_kv({key: kv for key, kv in found.items() if not key.draft}, model)


def test_an_unknown_backends_bytes_are_opaque(model, store):
    save(model, store)
    assert [read_chunk(path)[0] for path in block_files(store)] == ["", ""]


@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "tensor_ranks", "stages", "shards"),
    [(2, 2, 2, [0, 1, 2, 3]), (1, 2, 1, [0]), (2, 4, 1, [0, 2])],
)
def test_the_ranks_store_each_layer_and_head_once(
    store, tmp_path, heads, tensor_ranks, stages, shards
):
    model = make_model(tmp_path / "model", num_key_value_heads=heads)
    # Every process of the server has to know the test platform's backend.
    (tmp_path / "sitecustomize.py").write_text(
        "from ucm_adapt.vllm.worker.contents import PLAIN_BACKENDS; PLAIN_BACKENDS.add('CUSTOM')"
    )
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "PYTHONPATH": str(tmp_path)}
    flags = ("--tensor-parallel-size", tensor_ranks, "--pipeline-parallel-size", stages)
    flags += ("--block-size", BLOCK, "--no-enable-prefix-caching")
    config = connector({"storage_backends": str(store), "store_pipeline": "Posix", **SETTINGS})
    with Server(model, config, *flags, directory=tmp_path, env=env) as server:
        assert hit(server, model, PROMPT) == 0
        until(lambda: hit(server, model, PROMPT) == STORED)
        assert server.transferred("save")[0] == 3 * len(shards)
    assert sorted(int(path.name.split(".")[2]) for path in block_files(store)) == sorted(2 * shards)
    assert_is_the_models_kv(stored_kv(block_files(store)), model)
