"""No KV is stored for a media item whose key would not stand for it."""

import pytest
from vllm import SamplingParams
from vllm.config import ECTransferConfig

from tests.block_files import block_files
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.media import image
from tests.cpu_engines.models import prompt
from tests.engines.support.harness import BLOCK
from tests.engines.support.inputs import answer_with, with_media_item
from tests.engines.support.llm import generate, running_llm
from tests.engines.support.media_prompts import BEFORE, PROMPTS, QWEN_IMAGE, MediaPrompt
from ucm_adapt.vllm.scheduler.media.elsewhere import mark_prepared_elsewhere

pytestmark = pytest.mark.usefixtures("patched")

ONE_OF_EACH = ["qwen3-omni audio", "qwen3-omni video", "kimi k2.5 image"]


@pytest.mark.full
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_item_with_a_uuid_bypasses(model_of, store, name):
    case = PROMPTS[name]
    model, (modality,) = model_of(case.kind), case.data(0)
    with running_llm(model, store, **case.llm_args) as engine:
        # A client can choose a name that looks like a hash.
        engine.ask(case.build(model, multi_modal_uuids={modality: ["a" * 64]}))
        assert any("known by a name" in line for line in engine.log)
    assert not block_files(store)


@pytest.mark.parametrize("modality", ["audio", "video", "vision_chunk"])
def test_an_item_that_is_prepared_or_encoded_elsewhere_bypasses(start, store, caplog, modality):
    engine = start()
    mark_prepared_elsewhere(marked := SamplingParams())
    sampling = {"extra_args": marked.extra_args}
    answer_with(engine, sampling=sampling, **with_media_item(modality, "a" * 64))
    # Set after the start, since the tiny model has no encoder for that connector to serve.
    transfer = ECTransferConfig(ec_connector="ECExampleConnector", ec_role="ec_consumer")
    engine.config.ec_transfer_config = transfer
    answer_with(engine, **with_media_item(modality, "b" * 64))
    assert "came ready prepared" in caplog.text and "--ec-transfer-config" in caplog.text
    assert not block_files(store)


@pytest.mark.full
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_new_weights_save_an_item_only_once_it_is_encoded_again(model_of, store, name):
    def retrain_the_towers(worker):
        for name, parameter in worker.get_model().named_parameters():
            if not name.startswith("language_model"):
                parameter.data *= 1.5

    case = PROMPTS[name]
    model = model_of(case.kind)
    request = case.build(model)
    with running_llm(model, store, **case.llm_args) as engine:
        old, _ = engine.ask(request)
        engine.llm.collective_rpc(retrain_the_towers)
        engine.ask([1])
        stale, _ = engine.ask(request)
        assert stale.matches(old), "vLLM has mended its encoder cache"
        engine.llm.llm_engine.reset_encoder_cache()
        (new, hits), (again, more_hits) = (engine.ask(request) for _ in range(2))
    assert hits == len(BEFORE) // BLOCK < more_hits
    assert again.matches(new) and not new.matches(old)


VIDEO = PROMPTS["qwen2.5-vl video"]
# The seed changes only the second image, so a hit ends between the two.
TWO_IMAGES = MediaPrompt(
    VIDEO.kind,
    QWEN_IMAGE + 2 * BLOCK * "<|audio_end|>" + QWEN_IMAGE,
    lambda seed: {"image": [image(9), image(seed)]},
)


@pytest.mark.full
@pytest.mark.parametrize(("case", "seed"), [(VIDEO, 0), (TWO_IMAGES, 1)], ids=["video", "images"])
def test_pruning_bypasses_what_a_hit_would_give_other_positions(model_of, store, case, seed):
    model, options = model_of(case.kind), case.llm_args | {"video_pruning_rate": 0.5}
    earlier, request = case.build(model, seed), case.build(model)
    with running_llm(model, store, **options) as engine:
        engine.ask(earlier)
        uncached, hits = engine.ask(request)
        assert hits == 0 and any("--video-pruning-rate" in line for line in engine.log)
        assert [engine.ask(prompt(2 * BLOCK + 1))[1] for _ in range(2)] == [0, 2]

    with in_process(model, **options | {"enable_prefix_caching": True}) as alone:
        assert generate(alone, request, 3).matches(uncached)
        assert alone.reset_prefix_cache()
        generate(alone, earlier, 3)
        assert not generate(alone, request, 3).matches(uncached), "vLLM has mended its positions"
