"""A media item misses from its first token on if any setting that shapes its KV differs."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image
from vllm import envs
from vllm.config import MultiModalConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.media.image import ImageMediaIO
from vllm.multimodal.media.video import VideoMediaIO
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader

from tests.cpu_engines.media import clip
from tests.engines.support.harness import BLOCK, is_needed, patches
from tests.engines.support.inputs import answer_with, with_media_item
from tests.engines.support.llm import running_llm
from tests.engines.support.media_prompts import BEFORE, PROMPTS
from ucm_adapt.compat.matrix import flag

MODALITIES = ("image", "vision_chunk", "audio", "video")
VIDEO = PROMPTS["qwen2.5-vl video"]
NEAREST = Image.Resampling.NEAREST.value
BLOCKS_BEFORE = len(BEFORE) // BLOCK

# Each row has two servers' settings, and the modalities that they must not share.
SETTINGS = [
    ({}, {"mm_processor_kwargs": {"fps": 1}}, MODALITIES),
    ({}, {"media_io_kwargs": {"video": {"num_frames": 8}}}, MODALITIES),
    ({}, {"video_pruning_rate": 0.5}, ["video"]),
    ({"video_pruning_rate": 0.25}, {"video_pruning_rate": 0.5}, ["video"]),
    ({}, {"video_pruning_rate": 0}, []),
]
if flag("vllm", "has_video_pruning_method"):
    PRUNED = {"video_pruning_rate": 0.5}
    SETTINGS.append((PRUNED, PRUNED | {"video_pruning_method": "vidcom2"}, ["video"]))
if flag("vllm", "has_mm_device_do_normalize"):
    # This model cannot normalise pixels on the device, so the setting does nothing.
    SETTINGS.append(({}, {"mm_device_do_normalize": False}, []))


def missing_modalities(start, **settings):
    """Answers a prompt of each modality on a new server, and lists those that miss at the item."""
    engine = start(changes={"model_config.multimodal_config": MultiModalConfig(**settings)})
    hits = {}
    for number, modality in enumerate(MODALITIES):
        job = answer_with(engine, **with_media_item(modality, str(number) * 64, 2 * BLOCK))
        hits[modality] = job.cached_tokens // BLOCK
    assert set(hits.values()) <= {0, 2, 4}
    return [modality for modality, blocks in hits.items() if blocks < 4]


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(("first", "second", "missing"), SETTINGS, ids=str)
def test_a_servers_setting_parts_the_modalities_that_it_shapes(start, first, second, missing):
    assert missing_modalities(start, **first) == list(MODALITIES)
    assert missing_modalities(start, **second) == list(missing)


@pytest.mark.usefixtures("patched")
def test_another_default_loader_misses_only_video(start, monkeypatch):
    missing_modalities(start)
    monkeypatch.setattr(envs, "VLLM_VIDEO_LOADER_BACKEND", "opencv_dynamic")
    assert missing_modalities(start) == ["video"]


@pytest.mark.full
@pytest.mark.usefixtures("patched")
def test_a_video_misses_under_the_options_of_another_request_or_checkpoint(
    model_of, store, tmp_path
):
    model = model_of(VIDEO.kind)
    with running_llm(model, store, **VIDEO.llm_args) as engine:
        usual, _ = engine.ask(VIDEO.build(model))
        options = {"mm_processor_kwargs": {"resample": NEAREST}}
        answer, hits = engine.ask(VIDEO.build(model, **options))
        assert hits == BLOCKS_BEFORE and not answer.matches(usual)

    edited = shutil.copytree(model, tmp_path / "edited")
    processor = json.loads((edited / "processor_config.json").read_text())
    processor["video_processor"]["resample"] = NEAREST
    (edited / "processor_config.json").write_text(json.dumps(processor))
    with running_llm(edited, store, **VIDEO.llm_args) as engine:
        answer, hits = engine.ask(VIDEO.build(edited))
        assert hits == BLOCKS_BEFORE and not answer.matches(usual)


if flag("vllm", "has_mm_device_do_normalize"):

    @pytest.mark.full
    @pytest.mark.usefixtures("patched")
    def test_a_video_misses_on_a_server_that_normalises_its_pixels_elsewhere(model_of, store):
        model = model_of(VIDEO.kind)
        request = VIDEO.build(model, mm_processor_kwargs={"image_std": [0.01] * 3})
        with running_llm(model, store, **VIDEO.llm_args) as engine:
            on_device, _ = engine.ask(request)
        with running_llm(model, store, mm_device_do_normalize=False, **VIDEO.llm_args) as engine:
            on_host, hits = engine.ask(request)
        assert hits == BLOCKS_BEFORE and not on_host.matches(on_device)


@VIDEO_LOADER_REGISTRY.register("by_option")
class LoaderWithAnOption(VideoLoader):
    """Like a decoder's `seek_mode`, its option changes the frames and not their metadata."""

    @classmethod
    def load_bytes(cls, data, seed, **options):
        return clip(seed)


def hashed(video):
    (item,) = (
        MultiModalDataParser().parse_mm_data({"video": [video]})["video"].get_all_items_for_hash()
    )
    return b"".join(MultiModalHasher.iter_item_to_bytes("video", item))


def from_a_file(seed):
    return VideoMediaIO(ImageMediaIO(), video_backend="by_option", seed=seed).load_bytes(b"a file")


def from_a_list_of_frames(shade):
    Image.new("RGBA", (64, 64)).save(file := io.BytesIO(), "PNG")
    loader = VideoMediaIO(ImageMediaIO(rgba_background_color=[shade] * 3))
    return loader.load_base64("video/jpeg", base64.b64encode(file.getvalue()).decode())


# Where vLLM hashes a request's options for video, it does so apart from the item.
LOADERS = [from_a_list_of_frames] + [from_a_file] * (not flag("vllm", "hashes_media_io_kwargs"))


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("load", LOADERS)
def test_a_videos_hash_covers_how_it_was_decoded_only_with_its_patch(load, patched):
    with patches(without=[] if patched else ["hash_video_frames"]):
        assert hashed(load(0)) == hashed(load(0))
        collide = hashed(load(0)) == hashed(load(1))
    assert collide == (is_needed("connector", "hash_video_frames") and not patched)
