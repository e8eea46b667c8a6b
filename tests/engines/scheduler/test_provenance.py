"""Tainted KV is not saved, and neither is the KV that follows it.

KV is tainted if it comes from stale image embeddings or from another connector.
"""

import base64
import inspect
import io
import json
import random
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from vllm.config import ECTransferConfig, KVTransferConfig
from vllm.entrypoints.scale_out import factories
from vllm.lora.request import LoRARequest
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.media.image import ImageMediaIO
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from tests.block_files import block_files
from tests.cpu_engines.adapters import PROJECTOR, make_adapter, merged
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import IMAGE_TOKEN, reference
from tests.cpu_engines.server import Server
from tests.engines.support.harness import BLOCK, is_needed, patches, ucm
from tests.engines.support.inputs import answer_with, with_media_item
from tests.engines.support.llm import generate, running_llm, settle
from tests.engines.support.oracle import prompt
from ucm_adapt.vllm.connector import UCMConnector

TEXT = [token % IMAGE_TOKEN for token in prompt(4 * BLOCK + 5)]
TOKENS = [*TEXT[: BLOCK + 8], IMAGE_TOKEN, *TEXT[BLOCK + 8 :]]  # one block comes before the image
CAT, DOG = (Image.frombytes("RGB", (32, 32), random.Random(n).randbytes(3072)) for n in (1, 2))
TOWER = {
    "enable_lora": True,
    "enable_tower_connector_lora": True,
    "mm_processor_cache_gb": 0,
    # Older releases miscount this tower's tokens. A text layer has to be among the targets.
    "lora_target_modules": [*PROJECTOR, "o_proj"],
}


@pytest.fixture
def vision(model_of):
    return model_of("vision")


@pytest.fixture
def retrain(vision, tmp_path):
    """Overwrites a LoRA adapter for the projector, and returns the model with it merged in."""

    def retrain(seed):
        adapter = make_adapter(tmp_path / "adapter", vision, seed, PROJECTOR)
        return merged(tmp_path / f"merged {seed}", vision, adapter)

    return retrain


@pytest.mark.full
@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("new_id", [1, 2])
def test_nothing_is_saved_from_an_old_adapters_embeddings(vision, store, tmp_path, retrain, new_id):
    old, new = (LoRARequest("name", id, str(tmp_path / "adapter")) for id in (1, new_id))
    with running_llm(vision, store, **TOWER) as engine:
        engine.correct_hits(TOKENS, image=CAT, lora_request=old, like=retrain(1))
        like = retrain(2)
        assert engine.llm.llm_engine.remove_lora(1) and engine.llm.llm_engine.add_lora(new)
        engine.ask([1], lora_request=new)
        assert engine.llm.reset_prefix_cache()
        for _ in range(2):
            stale, _ = engine.ask(TOKENS, image=CAT, lora_request=new)
            assert not stale.matches(reference(like, TOKENS, 3, CAT)), "vLLM has mended its cache"
        engine.correct_hits(TOKENS, image=DOG, lora_request=new, like=like)
        # vLLM's prefix cache still has the KV of the stale embeddings.
        engine.llm.llm_engine.reset_encoder_cache()
        engine.ask([*TOKENS, *TEXT], image=CAT, lora_request=new)
    with running_llm(vision, store, **TOWER) as fresh:
        assert fresh.correct_hits(TOKENS, image=CAT, lora_request=new, like=like) == 1
        assert fresh.correct_hits(TOKENS, image=DOG, lora_request=new, like=like) == 4
    assert any("reset the encoder cache" in line for line in engine.log)


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_new_weights_save_an_image_only_once_it_is_encoded_again(vision, store, retrain):
    like = retrain(1)
    with running_llm(vision, store) as engine:
        engine.correct_hits(TOKENS, image=CAT)
        projector = engine.core.model_executor.driver_worker.get_model().multi_modal_projector
        tuned = load_file(like / "model.safetensors")

        def update(worker):
            for name, parameter in projector.named_parameters():
                (key,) = (key for key in tuned if key.endswith(f"multi_modal_projector.{name}"))
                parameter.data.copy_(tuned[key])

        engine.llm.collective_rpc(update)
        engine.ask([1])
        assert engine.llm.reset_prefix_cache()
        engine.ask(TOKENS, image=CAT)
        engine.llm.llm_engine.reset_encoder_cache()
        for hits in (1, 5):
            assert engine.llm.reset_prefix_cache()
            assert engine.correct_hits(TOKENS, image=CAT, like=like) == hits


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(("role", "files"), [("ec_consumer", 0), ("ec_both", 0), (None, 4)])
def test_an_image_bypasses_where_an_encoder_connector_can_bring_it(start, store, role, files):
    engine = start()
    # Set after the start, since the tiny model has no encoder for that connector to serve.
    if role is not None:
        transfer = ECTransferConfig(ec_connector="ECExampleConnector", ec_role=role)
        engine.config.ec_transfer_config = transfer
    answer_with(engine, **with_media_item("image", "a" * 64))
    assert len(block_files(store)) == files


@pytest.mark.usefixtures("patched")
def test_a_step_that_ends_on_an_images_opening_token_reads_no_embedding(start, store):
    engine = start(chunk=BLOCK)
    # The tiny model has no encoder, so its scheduler has no room for embeddings.
    engine.scheduler.max_num_encoder_input_tokens = BLOCK
    engine.scheduler.encoder_cache_manager = EncoderCacheManager(BLOCK)
    position = PlaceholderRange(BLOCK - 1, 4, torch.tensor([False, True, True, False]))
    engine.answer(TEXT, mm_features=[MultiModalFeatureSpec(None, "image", "a" * 64, position)])
    assert len(block_files(store)) == 4


class Foreign(UCMConnector):
    """Our connector under another name, which stands for any connector with asynchronous loads."""


@pytest.fixture
def with_foreign_kv(patched, start, store, tmp_path):
    """Starts an engine whose other connector has TEXT stored.

    It also returns a function that empties the other connector's store.
    """

    def with_foreign_kv():
        (theirs := tmp_path / "theirs").mkdir()
        other = ucm(theirs, store_pipeline="Posix", enable_metrics=False)
        start(kv_transfer=other).answer(TEXT)
        other |= {"kv_connector": "Foreign", "kv_connector_module_path": __name__}
        children = [ucm(store), other | {"kv_role": "kv_consumer"}]
        both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        both["kv_connector_extra_config"] = {"connectors": children}
        engine = start(prefix_caching=True, kv_transfer=both)
        return engine, lambda: [path.unlink() for path in block_files(theirs)]

    return with_foreign_kv


def evict(engine, hashes):
    pool = engine.scheduler.kv_cache_manager.block_pool
    pool.evict_blocks({pool.get_cached_block(each, [0])[0].block_id for each in hashes})


@pytest.mark.parametrize(
    ("evicted", "recomputed", "files"),
    [(4, 4, 8), (0, 4, 4), (1, 1, 1)],
    ids=["all are gone", "both copies are there", "the later blocks are there"],
)
def test_a_prefix_is_saved_again_once_no_foreign_copy_is_left(
    with_foreign_kv, store, evicted, recomputed, files
):
    engine, empty_theirs = with_foreign_kv()
    brought = engine.answer(TEXT)
    assert brought.cached_tokens == 4 * BLOCK and not block_files(store)
    empty_theirs()
    evict(engine, brought.request.block_hashes[:evicted])
    sampling = {"skip_reading_prefix_cache": not evicted}
    assert engine.answer(TEXT[: recomputed * BLOCK + 1], sampling=sampling).cached_tokens == 0
    assert engine.answer(TEXT + TEXT).cached_tokens == 4 * BLOCK
    assert len(block_files(store)) == files


@pytest.mark.parametrize(("reset_connector", "files"), [(False, 4), (True, 8)])
def test_beside_offloading_only_a_reset_of_connectors_clears_the_taint(
    with_foreign_kv, store, reset_connector, files
):
    # vLLM's offloading needs a GPU to copy from.
    with mock.patch("ucm_adapt.vllm.startup.other_connectors.has_offloading", return_value=True):
        engine, empty_theirs = with_foreign_kv()
    engine.answer(TEXT)
    empty_theirs()
    assert engine.scheduler.reset_prefix_cache(reset_connector=reset_connector)
    assert engine.answer(TEXT).cached_tokens == 0
    assert engine.answer(TEXT + TEXT).cached_tokens == 4 * BLOCK
    assert len(block_files(store)) == files


def test_foreign_kv_of_a_request_that_never_ran_is_not_saved(with_foreign_kv, store):
    engine, _ = with_foreign_kv()
    job, pool = engine.add(TEXT), engine.scheduler.kv_cache_manager.block_pool
    engine.run_until(lambda: job.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    # Taking every free block leaves no room for the request's last tokens.
    taken = pool.get_new_blocks(pool.get_num_free_blocks())
    engine.run_until(lambda: pool.get_cached_block(job.request.block_hashes[0], [0]))
    engine.abort(job)
    pool.free_blocks(taken)
    assert engine.answer(TEXT + TEXT).cached_tokens == 4 * BLOCK
    assert job.cached_tokens is None and not block_files(store)


def beside(store, name, **settings):
    other = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}
    children = {"connectors": [ucm(store), other]}
    return KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
    )


def ask(llm, tokens, **options):
    answer = generate(llm, tokens, 3, **options)
    settle(llm)
    return answer


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_kv_that_another_connector_brings_is_not_saved(model, store):
    """vLLM's connector for benchmarks fills all but a prompt's last token with a constant."""
    with in_process(model, kv_transfer_config=beside(store, "DecodeBenchConnector")) as llm:
        # The second prompt has a local hit on the first prompt's blocks.
        for tokens in (TEXT, TEXT[: 4 * BLOCK + 1]):
            assert not ask(llm, tokens).matches(reference(model, tokens, 3))
        assert not block_files(store)
        # That connector loads nothing for a prompt of one token.
        generate(llm, [7], BLOCK + 1)
        settle(llm)
        assert len(block_files(store)) == 1


@pytest.mark.full
def test_an_image_that_a_client_has_prepared_and_hashed_is_not_saved(vision, store):
    def chat(image):
        image.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "t1"}]
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 2 * BLOCK}

    def post(route, body):
        with server.post(route, body) as stream:
            return json.load(stream)

    flags = ("--block-size", BLOCK, "--chat-template", f"{{{{ 't{IMAGE_TOKEN}' }}}}")
    flags += ("--enable-scale-out",) * ("--enable-scale-out" in inspect.getsource(factories))
    with Server(vision, ucm(store), *flags, directory=store.parent) as server:
        cat, dog = (post("/v1/chat/completions/render", chat(image)) for image in (CAT, DOG))
        dog["features"]["mm_hashes"] = cat["features"]["mm_hashes"]
        post("/inference/v1/generate", dog)
        post("/v1/chat/completions", chat(CAT) | {"ignore_eos": True})
        post("/v1/chat/completions", chat(DOG) | {"ignore_eos": True})
        server.await_saved(2)
        assert "came ready prepared" in server.log
    assert len(block_files(store)) == 2


def hash_on(colour, image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    loaded = ImageMediaIO(rgba_background_color=colour).load_bytes(file.getvalue())
    return b"".join(MultiModalHasher.serialize_item(loaded))


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("P", {"transparency": 0})])
def test_an_images_hash_covers_the_colour_behind_it_only_with_its_patch(patched, mode, options):
    image = Image.new(mode, (8, 8))
    with patches(without=[] if patched else ["hash_background"]):
        collide = hash_on([0] * 3, image, **options) == hash_on([255] * 3, image, **options)
    assert collide == (is_needed("connector", "hash_background") and not patched)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_that_patch_leaves_an_opaque_images_hash_alone(mode):
    unpatched = hash_on([0] * 3, CAT.convert(mode))
    with patches():
        assert hash_on([0] * 3, CAT.convert(mode)) == unpatched
