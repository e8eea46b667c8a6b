"""Each kind of model hits after a restart, with the log-probabilities of an uncached run."""

import importlib.util

import pytest

from tests.block_files import block_files, flip_a_byte, forge_zeroed_kv, group_of
from tests.cpu_engines.models import reference
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt
from ucm_adapt.store import Outcome

pytestmark = pytest.mark.usefixtures("patched")

# Each kind of model names the cache manager of the group whose zeroed blocks must change the
# answer.
KINDS = {
    "gated delta": "MambaManager",
    "mamba2": "MambaManager",
    "short convolution": "MambaManager",
    "sliding window": "SlidingWindowManager",
    "mla": "FullAttentionManager",
}
CASES = [
    pytest.param(kind, "1", marks=() if kind == "gated delta" else pytest.mark.full)
    for kind in KINDS
]
if importlib.util.find_spec("vllm.v1.worker.gpu_model_runner"):
    CASES.append(pytest.param("gated delta", "0", id="gated delta-V1 runner"))


@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize(("kind", "v2_runner"), CASES)
def test_a_restarted_engine_hits_and_answers_as_without_a_cache(
    model_of, store, monkeypatch, kind, v2_runner, use_layerwise
):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", v2_runner)
    model, files = model_of(kind), {}
    with running_llm(model, store) as cold:
        blocks = 96 // cold.alignment
        sound, damaged, zeroed = (prompt(blocks * cold.alignment + 2, seed) for seed in range(3))
        managers = cold.core.scheduler.kv_cache_manager.coordinator.single_type_managers
        group = [type(manager).__name__ for manager in managers].index(KINDS[kind])
        for name, tokens in {"sound": sound, "damaged": damaged, "zeroed": zeroed}.items():
            before = set(block_files(store))
            assert cold.ask(tokens, 1)[1] == 0
            files[name] = [p for p in set(block_files(store)) - before if group_of(p) == group]
    for path in files["damaged"]:
        flip_a_byte(path)
    for path in files["zeroed"]:
        forge_zeroed_kv(path)

    with running_llm(model, store, {"use_layerwise": use_layerwise}) as restarted:
        assert restarted.correct_hits(sound) == blocks
        assert set(restarted.transfers.load_counts) == {Outcome.OK}
        assert any("load by layer" in line for line in restarted.log) is use_layerwise

        assert restarted.correct_hits(damaged) == blocks
        assert restarted.transfers.load_counts[Outcome.DAMAGED]

        answer, hits = restarted.ask(zeroed, 1)
        assert hits == blocks and not answer.matches(reference(model, zeroed, 1))
        assert not any("whole blocks" in line for line in restarted.log)
