"""Models with an indexer cache hit after a restart, with the answers of an uncached run."""

import importlib.util

import pytest
import torch

from tests.block_files import block_files, flip_a_byte
from tests.cpu_engines.flagships import llm_args_of
from tests.engines.support.indexed import INDEXED_KINDS
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt
from tests.engines.support.restarts import check_restart
from ucm_adapt.store import Outcome

pytestmark = pytest.mark.usefixtures("patched")

ATTENTION = "model.layers.N.self_attn.attn"


def arguments(kind):
    """Each step computes one block, so a token is in the same batch with and without a hit.

    Otherwise it could round to another fp8 value, which matters more than the tests' tolerance.
    """
    args = llm_args_of(kind)
    return args | {"max_num_batched_tokens": args["block_size"]}


def hit_tokens(kind):
    """Enough tokens that the indexer has to leave most of them out."""
    return 3 * 128 if kind == "minimax m3" else 2 * 64


def pages_by_layer(engine):
    """The contents of the pages that each layer has written or loaded."""
    layers = engine.core.vllm_config.compilation_config.static_forward_context
    return {
        name: {page.numpy().tobytes() for page in layer.kv_cache if page.any()}
        for name, layer in layers.items()
    }


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=() if k == "glm-5" else pytest.mark.full) for k in INDEXED_KINDS],
)
def test_a_hit_needs_the_kv_and_the_indexers_keys(model_of, store, kind):
    caches = check_restart(model_of(kind), store, hit_tokens(kind), **arguments(kind))
    indexer = "attn.index_cache" if kind == "minimax m3" else "indexer.k_cache"
    assert caches == [ATTENTION, f"model.layers.N.self_attn.{indexer}"]


@pytest.mark.full
@pytest.mark.parametrize(
    "change",
    [{"kv_cache_dtype": "auto"}, {"block_size": 128}],
    ids=["unquantised KV", "two kernel blocks in a block"],
)
def test_other_pages_hit_too(model_of, store, change):
    args = arguments("deepseek v3.2") | change
    assert len(check_restart(model_of("deepseek v3.2"), store, 2 * 64, **args)) == 2


@pytest.mark.full
@pytest.mark.parametrize("kind", INDEXED_KINDS)
def test_a_failed_load_is_recomputed_and_saved_again(model_of, store, kind):
    model, args, tokens = model_of(kind), arguments(kind), prompt(hit_tokens(kind) + 5)
    args["enable_prefix_caching"] = False
    with running_llm(model, store, **args) as cold:
        cold.ask(tokens[: cold.alignment + 1], 1)
        first_block = set(block_files(store))
        expected, _ = cold.ask(tokens)
    for path in set(block_files(store)) - first_block:
        flip_a_byte(path)

    with running_llm(model, store, **args) as restarted:
        assert restarted.ask(tokens)[0].matches(expected)
        assert restarted.transfers.load_counts[Outcome.DAMAGED]
    with running_llm(model, store, **args) as healed:
        answer, hits = healed.ask(tokens)
        assert answer.matches(expected) and hits * healed.alignment == hit_tokens(kind)
        assert set(healed.transfers.load_counts) == {Outcome.OK}


@pytest.mark.full
@pytest.mark.parametrize("kind", INDEXED_KINDS)
def test_layerwise_loads_give_way_since_no_indexer_waits_for_its_keys(model_of, store, kind):
    model, args, tokens = model_of(kind), arguments(kind), prompt(hit_tokens(kind) + 5)
    with running_llm(model, store, **args) as cold:
        expected, _ = cold.ask(tokens)
    with running_llm(model, store, {"use_layerwise": True}, **args) as restarted:
        answer, hits = restarted.ask(tokens)
        assert answer.matches(expected) and hits * restarted.alignment == hit_tokens(kind)
        assert any("whole blocks in spite of use_layerwise" in line for line in restarted.log)
        assert not any("load by layer" in line for line in restarted.log)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["deepseek v3.2", "glm-5"])
def test_an_mtp_drafts_kv_and_indexer_keys_are_loaded_too(model_of, store, kind):
    model, tokens = model_of(kind), prompt(2 * 64 + 5)
    args = arguments(kind) | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    with running_llm(model, store, **args) as cold:
        expected, _ = cold.ask(tokens, 6)
        computed = pages_by_layer(cold)
    assert "model.layers.4.self_attn.indexer.k_cache" in computed

    with running_llm(model, store, enable_prefix_caching=False, **args) as restarted:
        answer, hits = restarted.ask(tokens, 6)
        assert answer.matches(expected) and hits == 2
        # The target corrects a draft that has wrong KV, so only the pages can show that.
        for layer, pages in pages_by_layer(restarted).items():
            assert len(pages & computed[layer]) >= hits, layer
        assert restarted.ask([*tokens[: 2 * 64], 0, 0, 0])[1] == 1


if importlib.util.find_spec("vllm.models.deepseek_v32.attention"):

    @pytest.mark.full
    def test_the_stand_ins_pack_pages_as_vllms_own_kernel_does():
        from vllm.models.deepseek_v32.common import kernels
        from vllm_on_cpu.indexed import fused, pages

        torch.manual_seed(0)
        norms = [(torch.randn(3, size), torch.randn(size), 1e-6) for size in (32, 512)]
        rotary, table = torch.randn(3, 64), torch.randn(3, 64)
        index = (torch.randn(3, 128), torch.randn(128), torch.randn(128), 1e-6, table)
        chosen = torch.empty(3, 32, dtype=torch.int32)

        def written_by(kernel):
            latents, keys = (torch.zeros(2, 64, row, dtype=torch.uint8) for row in (656, 132))
            kernel(
                *(torch.arange(3), *norms[0], *norms[1], rotary, table, *index, chosen),
                slot_mapping=64 + torch.arange(3),
                mla_kv_cache=latents,
                mla_kv_cache_dtype="fp8_ds_mla",
                indexer_k_cache=keys,
                index_rope_interleave=False,
            )
            where = torch.tensor([1]), 3
            return pages.read_latents(latents, *where), pages.read_index_keys(keys, *where)

        real, ours = written_by(kernels.fused_norm_rope), written_by(fused.fused_norm_rope)
        # Triton's interpreter halves the few fp8 values that round up to a power of two.
        for our_rows, real_rows in zip(ours, real, strict=True):
            close = [our_rows.isclose(times * real_rows, rtol=0.15, atol=0.01) for times in (1, 2)]
            assert (close[0] | close[1]).all() and close[0].float().mean() > 0.9
