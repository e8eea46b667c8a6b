"""The cache works together with vLLM's other features, such as LoRA, images and speculation."""

import contextlib
import random
import time

import pytest
from PIL import Image
from vllm.lora.request import LoRARequest

from tests.block_files import block_files, forge_zeroed_kv, stored_blocks
from tests.cpu_engines.adapters import make_adapter, merged
from tests.cpu_engines.drafts import NGRAM, make_draft
from tests.cpu_engines.models import IMAGE_TOKEN
from tests.engines.support.harness import BLOCK
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt
from ucm_adapt.compat import matrix
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Outcome

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

PROMPT = prompt(4 * BLOCK + 5)


class TestAdapters:
    @pytest.fixture
    def adapter(self, model, tmp_path):
        """Writes an adapter, and gives the options of a request that uses it."""

        def adapter(seed, id=1, name="support", directory="adapter"):
            path = make_adapter(tmp_path / directory, model, seed)
            like = merged(tmp_path / f"merged {time.monotonic_ns()}", model, path)
            return {"lora_request": LoRARequest(name, id, str(path)), "like": like}

        return adapter

    def test_an_adapter_hits_by_its_weights_and_not_by_its_name(self, model, store, adapter):
        with running_llm(model, store, enable_lora=True) as cold:
            assert cold.correct_hits(PROMPT) == 0
            assert cold.correct_hits(PROMPT, **adapter(seed=1)) == 0
        with running_llm(model, store, enable_lora=True) as restarted:
            assert restarted.correct_hits(PROMPT, **adapter(seed=2)) == 0
            renamed = adapter(seed=1, id=7, name="other", directory="elsewhere")
            assert restarted.correct_hits(PROMPT, **renamed) == 4
            assert restarted.correct_hits(PROMPT) == 4
            assert restarted.transfers.load_counts == {Outcome.OK: 8}

    def test_an_adapter_that_changes_on_disk_while_evicted_gets_no_old_kv(
        self, model, store, adapter
    ):
        with running_llm(model, store, enable_lora=True, enable_prefix_caching=False) as engine:
            engine.correct_hits(PROMPT, **adapter(seed=1))
            engine.correct_hits([1], **adapter(seed=2, id=2, name="other", directory="other"))
            changed = adapter(seed=3)
            engine.correct_hits(PROMPT, **changed)
            assert engine.transfers.load_counts == {Outcome.EXPIRED: 4}
            assert [engine.correct_hits(PROMPT, **changed) for _ in range(2)] == [0, 4]

    def test_vllms_own_stale_hit_under_a_reused_name_is_not_stored(self, model, store, adapter):
        with running_llm(model, store, enable_lora=True) as engine:
            bypassing = adapter(seed=1)
            bypassing["lora_request"].load_inplace = True
            engine.correct_hits(PROMPT, **bypassing)
            assert engine.llm.llm_engine.remove_lora(1)
            changed = adapter(seed=2)
            assert engine.llm.llm_engine.add_lora(changed["lora_request"])
            for _ in range(2):
                engine.ask(PROMPT, lora_request=changed["lora_request"])
            assert not block_files(store)
            assert engine.llm.reset_prefix_cache()
            assert engine.correct_hits(PROMPT, **changed) == 0
            assert stored_blocks(store) == 4


def test_a_hit_covers_the_same_image_and_ends_at_another(model_of, store):
    cat, dog = (Image.frombytes("RGB", (32, 32), random.Random(n).randbytes(3072)) for n in (1, 2))
    text = [token % IMAGE_TOKEN for token in PROMPT]
    tokens = [*text[: BLOCK + 8], IMAGE_TOKEN, *text[BLOCK + 8 :]]
    with running_llm(model_of("vision"), store) as cold:
        assert cold.correct_hits(tokens, image=cat) == 0
    with running_llm(model_of("vision"), store, enable_prefix_caching=False) as restarted:
        assert restarted.correct_hits(tokens, image=cat) == 5
        assert restarted.correct_hits(tokens, image=dog) == 1
        # This hit ends inside the image.
        assert restarted.correct_hits([*tokens[: BLOCK + 9], 1, 2], image=cat) == 2


def test_a_drafts_kv_is_loaded_and_shared_only_with_the_same_next_tokens(model, store, tmp_path):
    draft = make_draft(tmp_path / "draft", model)
    with running_llm(model, store, speculative_config=draft) as cold:
        answer, hits = cold.ask(PROMPT, 2 * BLOCK)
        assert hits == 0
    with running_llm(
        model, store, speculative_config=draft, enable_prefix_caching=False
    ) as restarted:
        assert any("blocks of 32768 bytes" in line for line in restarted.log)  # four layers
        assert restarted.correct_hits(PROMPT + answer.tokens) == 6
        assert restarted.correct_hits([*PROMPT[: 4 * BLOCK], 0, 0, 0]) == 3
    with running_llm(model, store) as without_it:
        assert without_it.correct_hits(PROMPT) == 0


def test_a_hybrid_that_speculates_stores_only_sound_states(model_of, store):
    model, repetitive = model_of("gated delta"), 23 * [1, 2, 3]
    with running_llm(model, store, speculative_config=NGRAM) as cold:
        answer, _ = cold.ask(repetitive, cold.alignment)
    with running_llm(model, store, speculative_config=NGRAM) as restarted:
        assert restarted.correct_hits(repetitive + answer.tokens) >= 69 // restarted.alignment > 0


def test_a_hybrid_with_a_draft_hits_unless_the_release_misplaces_states(model_of, store, tmp_path):
    model = model_of("gated delta")
    options = {"speculative_config": make_draft(tmp_path / "draft", model)}
    refused = pytest.raises(UnsupportedError, match="misplaces")
    with (
        refused if matrix.flag("vllm", "drafts_misplace_states") else contextlib.nullcontext(),
        running_llm(model, store, **options) as engine,
    ):
        tokens = prompt(2 * engine.alignment + 5)
        engine.ask(tokens, 1)
        assert engine.llm.reset_prefix_cache()
        assert engine.correct_hits(tokens) > 0


def test_fp8_kv_hits_and_matches_an_uncached_run(model, store):
    with running_llm(model, store, kv_cache_dtype="fp8") as cold:
        uncached, _ = cold.ask(PROMPT)
    with running_llm(model, store, kv_cache_dtype="fp8", enable_prefix_caching=False) as restarted:
        answer, hits = restarted.ask(PROMPT)
        assert hits == 4 and answer.matches(uncached)
        for path in block_files(store):
            forge_zeroed_kv(path)
        restarted.core.scheduler.reset_connector_cache()
        restarted.ask([1])
        assert not restarted.ask(PROMPT)[0].matches(uncached)


def test_hits_outlast_a_sleep_and_what_it_cut_short_is_not_stored(model, store):
    unsaved = prompt(3 * BLOCK + 1, seed=1)
    with running_llm(model, store, enable_sleep_mode=True) as engine:
        engine.correct_hits(PROMPT)
        engine.ask(unsaved, 1, settle=False)
        engine.llm.sleep(level=1)
        engine.llm.wake_up()
        engine.settle()
        assert engine.correct_hits(PROMPT) == 4
        assert engine.correct_hits(unsaved) == 0


def test_a_reset_right_after_a_request_keeps_its_saves(model, store):
    with running_llm(model, store) as engine:
        engine.ask(PROMPT, 1, settle=False)
        assert engine.llm.reset_prefix_cache()
        engine.settle()
        assert engine.correct_hits(PROMPT) == 4


def test_new_weights_hit_only_their_own_kv(model, store, tmp_path):
    tuned = merged(tmp_path / "tuned", model, make_adapter(tmp_path / "adapter", model, seed=1))
    with running_llm(model, store, enable_prefix_caching=False) as engine:
        engine.correct_hits(PROMPT)
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tuned)})
        engine.correct_hits(PROMPT, like=tuned)
        assert [engine.correct_hits(PROMPT, like=tuned) for _ in range(2)] == [0, 4]
    with running_llm(model, store) as restarted:
        assert restarted.correct_hits(PROMPT) == 4
