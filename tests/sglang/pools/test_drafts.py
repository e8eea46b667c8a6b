"""Speculative decoding. A draft's KV shapes only what it proposes, and never the answer."""

import pytest
import safetensors.torch

from tests.block_files import shard_of
from tests.cpu_engines import sglang_drafts
from tests.cpu_engines.models import make_model, prompt
from tests.sglang.pools.restarts import (
    PROMPT,
    ask,
    ask_with_zeros,
    assert_same,
    check_restart,
    files_of_group,
    start,
)
from ucm_adapt.compat.matrix import flag

__test__ = flag("sglang", "awaits_sidecar_loads")

KV, DRAFT = 0, 2
OWN_LAYER = ("--speculative-algorithm", "NEXTN", *sglang_drafts.CHAIN)
full = pytest.mark.full


def start_with(draft, model, store, **options):
    return start(model, store, *draft.flags, architectures=[draft.architecture], **options)


@pytest.mark.parametrize(
    ("make", "page", "patched", "hit"),
    [
        (sglang_drafts.eagle3, 1, True, 598),
        pytest.param(sglang_drafts.eagle, 16, True, 592, marks=full),
        pytest.param(sglang_drafts.dflash, 1, True, 599, marks=full),
        pytest.param(sglang_drafts.eagle3, 16, False, 592, marks=full),
    ],
)
def test_a_restart_hits(model, store, tmp_path, make, page, patched, hit):
    draft = make(tmp_path / "draft")

    def launch():
        return start_with(draft, model, store, page=page, patched=patched)

    check_restart(launch, store, hit, [KV], [DRAFT])


@full
def test_a_models_own_draft_layer_is_stored_in_its_pages(store, tmp_path):
    v3 = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    model = make_model(tmp_path / "model", "deepseek v3.2", index_topk=None, **v3)
    sglang_drafts.sharpen_attention(model, "layers.4.")
    flags = (*OWN_LAYER, "--hicache-mem-layout", "layer_first")  # each layer is a part of a chunk

    def launch():
        return start(model, store, *flags, architectures=["DeepseekV3ForCausalLMNextN"])

    with launch() as server:
        uncached = ask(server)
    with launch() as server:
        assert_same(ask(server), uncached, 592)
        reply = ask_with_zeros(server, store, KV, parts=[4])
        assert reply.answer.matches(uncached.answer)
        assert reply.proposals != uncached.proposals


@full
def test_a_model_with_an_indexer_and_its_own_draft_layer_hits(model_of, store):
    def launch():
        model, draft = model_of("deepseek v3.2"), ["DeepseekV3ForCausalLMNextN"]
        return start(model, store, *OWN_LAYER, page=64, architectures=draft)

    check_restart(launch, store, 576, [KV, 2])


@full
def test_pages_are_not_shared_with_another_next_token_or_another_draft(model, store, tmp_path):
    draft = sglang_drafts.eagle3(tmp_path / "draft")
    with start_with(draft, model, store) as server:
        ask(server)
        for shared, hit in [(513, 512), (512, 256)]:
            tokens = PROMPT[:shared] + prompt(40, 1)
            assert_same(ask(server, tokens), ask(server, tokens, cache_salt=str(hit)), hit)
    file = tmp_path / "draft" / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(weights | {"fc.weight": -weights["fc.weight"]}, file)
    with start_with(draft, model, store) as server:
        assert ask(server).stored == 0


@full
def test_each_rank_saves_its_heads_of_a_draft_beside_latent_attention(model_of, store, tmp_path):
    """SGLang saves such a model's own KV on the first rank alone."""
    draft = sglang_drafts.eagle3(tmp_path / "draft")
    with start_with(draft, model_of("mla"), store, ranks=2) as server:
        uncached = ask(server)
        shards = [set(map(shard_of, files_of_group(store, group))) for group in (KV, DRAFT)]
        assert shards == [{0}, {0, 1}]
        assert_same(ask(server), uncached, 592)


if flag("sglang", "splits_keep_window_locks"):

    @full
    def test_a_model_with_a_sliding_window_and_a_draft_hits(model_of, store, tmp_path):
        draft = sglang_drafts.eagle3(tmp_path / "draft")

        def launch():
            return start_with(draft, model_of("gpt-oss"), store, page=1)

        check_restart(launch, store, 598, [KV, 2], [3])
