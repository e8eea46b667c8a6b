"""Decode and prefill context parallelism (DCP and PCP), on real engines with worker processes."""

import importlib.util
from typing import NamedTuple

import pytest
from vllm.config import SpeculativeConfig

from tests.block_files import block_files, flip_a_byte, forge_zeroed_kv, group_of, shard_of
from tests.cpu_engines.drafts import make_draft
from tests.cpu_engines.flagships import flagship, llm_args_of
from tests.cpu_engines.models import make_model, prompt, reference
from tests.engines.support.context_parallel import Sizes
from tests.engines.support.forked import ANSWER_TOKENS, forked_llm
from tests.layouts import stored_kv
from ucm_adapt.vllm.worker import contents

pytestmark = pytest.mark.usefixtures("patched")


class Launch(NamedTuple):
    kind: str
    sizes: Sizes
    shards: set[int]  # Those that it stores of its attention layers.
    kv_heads: int | None = None  # DCP needs several ranks to have each of them.
    draft: dict | None = None  # What to add to the settings of an EAGLE draft.


DCP = Sizes(tensor=2, decode=2)
QUICK = "mla, dcp"
LAUNCHES = {
    QUICK: Launch("mla", DCP, {0, 1}),
    "mla, dcp on half of the ranks": Launch("mla", Sizes(4, decode=2, interleave=16), {0, 1}),
    "mla, pcp": Launch("mla", Sizes(prefill=2), {0}),
    "gqa, dcp": Launch("dense", Sizes(4, decode=2, interleave=4), {0, 1, 2, 3}),
    "hybrid, dcp": Launch("gated delta", DCP, {0, 1}, kv_heads=1),
    "indexer, dcp": Launch("deepseek v3.2", DCP, {0, 1}),
    "draft, dcp": Launch("dense", DCP, {0, 1}, kv_heads=1, draft={}),
}
if importlib.util.find_spec("vllm.models.kimi_k3"):
    LAUNCHES["kimi k3, dcp"] = Launch("kimi k3", DCP, {0, 1})
if (_DRAFT_SIZE := "draft_decode_context_parallel_size") in SpeculativeConfig.__dataclass_fields__:
    LAUNCHES["undivided draft, dcp"] = LAUNCHES["draft, dcp"]._replace(draft={_DRAFT_SIZE: 1})


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == QUICK else pytest.mark.full) for name in LAUNCHES
    ]
)
def launch(request):
    return LAUNCHES[request.param]


@pytest.fixture
def model(launch, tmp_path):
    sizes = {"num_key_value_heads": launch.kv_heads} if launch.kv_heads else {}
    return make_model(tmp_path / "model", launch.kind, **sizes)


@pytest.fixture
def llm_args(launch, model, tmp_path):
    llm_args = llm_args_of(launch.kind) | launch.sizes.flags | {"kv_cache_memory_bytes": 2 << 20}
    if launch.draft is not None:
        llm_args["speculative_config"] = make_draft(tmp_path / "draft", model) | launch.draft
    return llm_args


@pytest.fixture(autouse=True)
def our_backend(monkeypatch):
    """The test platform's backends have FlashAttention's and FlashMLA's order of channels."""
    monkeypatch.setattr(contents, "PLAIN_BACKENDS", {"CUSTOM"})


def test_a_restart_needs_every_shard_and_outlives_the_loss_of_one(launch, model, llm_args, store):
    with forked_llm(model, store, **llm_args) as cold:
        block, uncached = cold.scheduler.block_size, {}
        hit = 2 * block
        divided = max(cold.planner._groups.full_attention, key=lambda group: group.block_tokens)

        def save(seed):
            """Computes a new prompt, and returns it with the files of its attention layers."""
            # Under DCP, vLLM would keep a hybrid's last state in the middle of the third block.
            tokens, before = prompt(hit + block // 2 + 5, seed), set(block_files(store))
            uncached[tuple(tokens)], cached = cold.ask(tokens)
            assert cached == 0
            written = set(block_files(store)) - before
            return tokens, [path for path in written if group_of(path) == divided.index]

        sound, files = save("sound")
        zeroed = {shard: save(shard) for shard in launch.shards}
        damaged, damaged_files = save("damaged")

    assert set(map(shard_of, files)) == launch.shards
    # A file can describe its layout only if its pages have consecutive tokens.
    assert bool(stored_kv(files)) == (launch.sizes.decode == 1)
    if flagship(launch.kind) is None:
        assert uncached[tuple(sound)].matches(reference(model, sound, ANSWER_TOKENS))
    for shard, (_, written) in zeroed.items():
        for path in written:
            if shard_of(path) == shard:
                forge_zeroed_kv(path)
    flip_a_byte(max(damaged_files, key=shard_of))

    with forked_llm(model, store, **llm_args) as restarted:

        def matches_and_hit(tokens):
            answer, cached = restarted.ask(tokens)
            return answer.matches(uncached[tuple(tokens)]), cached

        assert matches_and_hit(sound) == (True, hit)
        for shard, (tokens, _) in zeroed.items():
            assert matches_and_hit(tokens) == (False, hit), f"zeros in shard {shard} went unseen"
        assert matches_and_hit(damaged)[0]
        assert matches_and_hit(damaged) == (True, hit)
