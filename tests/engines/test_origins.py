"""KV that one of the engine's other caches has spoiled is not saved, nor is what follows it."""

import base64
import inspect
import io
import json
import random

import pytest
from PIL import Image
from safetensors.torch import load_file
from vllm.config import ECTransferConfig, KVTransferConfig
from vllm.entrypoints.scale_out import factories
from vllm.lora.request import LoRARequest
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.media.image import ImageMediaIO

from tests.block_files import block_files
from tests.cpu_engines.adapters import PROJECTOR, make_adapter, merged
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import IMAGE_TOKEN, reference
from tests.cpu_engines.server import Server
from tests.engines.harness import BLOCK, is_needed, patches, ucm
from tests.engines.oracle import prompt
from tests.engines.test_isolation import answer_with, with_medium
from tests.engines.whole import generate, settle, whole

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
    """Writes a projector's adapter over the last one, and gives the model that it amounts to."""

    def retrain(seed):
        adapter = make_adapter(tmp_path / "adapter", vision, seed, PROJECTOR)
        return merged(tmp_path / f"merged {seed}", vision, adapter)

    return retrain


@pytest.mark.full
@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("new_id", [1, 2])
def test_nothing_is_saved_from_an_old_adapters_embeddings(vision, store, tmp_path, retrain, new_id):
    old, new = (LoRARequest("name", id, str(tmp_path / "adapter")) for id in (1, new_id))
    with whole(vision, store, **TOWER) as engine:
        engine.correct_hits(TOKENS, image=CAT, lora_request=old, like=retrain(1))
        like = retrain(2)
        assert engine.llm.llm_engine.remove_lora(1) and engine.llm.llm_engine.add_lora(new)
        engine.ask([1], lora_request=new)
        assert engine.llm.reset_prefix_cache()
        for _ in range(2):
            stale, _ = engine.ask(TOKENS, image=CAT, lora_request=new)
            assert not stale.matches(reference(like, TOKENS, 3, CAT)), "vLLM has mended its cache"
        engine.correct_hits(TOKENS, image=DOG, lora_request=new, like=like)
        # Its prefix cache still has the KV of those embeddings.
        engine.llm.llm_engine.reset_encoder_cache()
        engine.ask([*TOKENS, *TEXT], image=CAT, lora_request=new)
    with whole(vision, store, **TOWER) as fresh:
        assert fresh.correct_hits(TOKENS, image=CAT, lora_request=new, like=like) == 1
        assert fresh.correct_hits(TOKENS, image=DOG, lora_request=new, like=like) == 4
    assert any("reset the encoder cache" in line for line in engine.log)


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_new_weights_save_an_image_only_once_it_is_encoded_again(vision, store, retrain):
    like = retrain(1)
    with whole(vision, store) as engine:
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
    answer_with(engine, **with_medium("image", "a" * 64))
    assert len(block_files(store)) == files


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
        # The second has the first's blocks from the prefix cache.
        for tokens in (TEXT, TEXT[: 4 * BLOCK + 1]):
            assert not ask(llm, tokens).matches(reference(model, tokens, 3))
        assert not block_files(store)
        # It brings nothing for a prompt of one token.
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


@pytest.mark.parametrize("patched", [True, False])
def test_an_images_hash_covers_the_colour_behind_it_only_with_its_patch(patched):
    Image.new("RGBA", (8, 8)).save(file := io.BytesIO(), "PNG")

    def hashed(colour):
        image = ImageMediaIO(rgba_background_color=colour).load_bytes(file.getvalue())
        return b"".join(MultiModalHasher.serialize_item(image))

    with patches(without=[] if patched else ["hash_background"]):
        collide = hashed([0, 0, 0]) == hashed([255, 255, 255])
    assert collide == (is_needed("connector", "hash_background") and not patched)
