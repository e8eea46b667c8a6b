"""In Gemma 4 an image's tokens attend both ways, so a step that ends inside it gives other KV."""

import pytest
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import Request, RequestStatus

from tests.cpu_engines.models import prompt
from tests.engines.support.harness import BLOCK, is_needed, patches, ucm
from tests.engines.support.inputs import answer_with, with_media_item
from tests.engines.support.llm import configure, running_llm
from tests.engines.support.media_prompts import BEFORE, PROMPTS
from ucm_adapt.vllm.scheduler.media.bidirectional import must_wait_after_hit

CASE = PROMPTS["gemma 4 image"]


@pytest.fixture
def attending_both_ways(template, monkeypatch):
    """Has a tiny text model declare what a model like Gemma 4 does, once vLLM has booted it."""
    monkeypatch.setattr(ModelConfig, "is_mm_prefix_lm", property(lambda _: True))


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_nothing_is_saved_of_an_image_that_a_step_has_split(model_of, store):
    model = model_of(CASE.kind)
    request = CASE.build(model)
    with running_llm(model, store, max_num_batched_tokens=64, **CASE.llm_args) as splitting:
        split, _ = splitting.ask(request)
        assert any("--disable-chunked-mm-input" in line for line in splitting.log)
    with running_llm(model, store, **CASE.llm_args) as engine:
        whole, hits = engine.ask(request)
        assert hits == len(BEFORE) // engine.alignment and not whole.matches(split)


@pytest.mark.usefixtures("attending_both_ways")
@pytest.mark.parametrize("patched", [True, False])
def test_a_busy_server_keeps_the_rest_of_an_image_whole_only_with_its_patch(start, patched):
    def start_with_an_encoder():
        changes = {"scheduler_config.disable_chunked_mm_input": True}
        engine = start(chunk=2 * BLOCK, changes=changes)
        # The tiny model has no encoder, so its scheduler has no room for embeddings.
        engine.scheduler.max_num_encoder_input_tokens = 2 * BLOCK
        engine.scheduler.encoder_cache_manager = EncoderCacheManager(2 * BLOCK)
        return engine

    item = range(BLOCK - 2, 3 * BLOCK - 2)
    position = PlaceholderRange(item.start, len(item))
    image = {"mm_features": [MultiModalFeatureSpec(None, "image", "a" * 64, position)]}
    tokens = prompt(3 * BLOCK)
    with patches(without=[] if patched else ["keep_media_whole"]):
        start_with_an_encoder().answer(tokens, params={"max_offload_tokens": BLOCK}, **image)
        engine = start_with_an_encoder()
        # These take 4 tokens of each step, which leaves no room for the 30 after the hit.
        busy = [engine.add([number], 1000) for number in range(4)]
        job = engine.add(tokens, **image)
        engine.run_until(lambda: job.request.num_computed_tokens)  # its load has started
        engine.run_until(lambda: job.request.status != RequestStatus.WAITING_FOR_REMOTE_KVS)
        for each in busy:
            engine.abort(each)
        engine.run_until(lambda: job.computed_tokens)
        is_split = job.cached_tokens + job.computed_tokens in item
        engine.drain()
    assert job.cached_tokens == BLOCK
    assert is_split == (is_needed("connector", "keep_media_whole") and not patched)


@pytest.mark.full
@pytest.mark.usefixtures("patched", "attending_both_ways")
@pytest.mark.parametrize("kind", ["mla"])
def test_an_image_bypasses_where_its_tokens_read_past_the_window(start, store, caplog):
    engine = start()
    answer_with(engine, **with_media_item("image", "a" * 64))
    assert "further back than the window" in caplog.text
    caplog.clear()
    answer_with(engine)
    assert "bypasses" not in caplog.text


if is_needed("connector", "keep_media_whole"):

    @pytest.mark.usefixtures("patched", "attending_both_ways")
    def test_a_hit_waits_for_no_step_that_a_draft_leaves_no_room_for(start, model, store):
        def waits(rest):
            image = MultiModalFeatureSpec(
                None, "image", "a" * 64, PlaceholderRange(0, BLOCK + rest)
            )
            request = Request("r", prompt(4 * BLOCK), SamplingParams(), None, mm_features=[image])
            return must_wait_after_hit(engine.scheduler, request, BLOCK, 1)

        engine = start(chunk=2 * BLOCK, changes={"scheduler_config.disable_chunked_mm_input": True})
        assert waits(2 * BLOCK)
        draft = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}
        launch = configure(model, ucm(store), speculative_config=draft)
        engine.config.speculative_config = launch.speculative_config  # It takes one slot of a step.
        assert waits(2 * BLOCK - 1) and not waits(2 * BLOCK)
