"""Other ways to launch SGLang: unpatched, in each layout, and attached to a running server."""

import base64
import io
import json
import shutil
import urllib.error

import pytest
from PIL import Image

from tests.block_files import block_files, shard_of
from tests.cpu_engines.adapters import make_adapter, merged
from tests.cpu_engines.models import IMAGE_TOKEN
from tests.cpu_engines.serving import StartError
from tests.cpu_engines.sglang_server import backend, has_model
from tests.layouts import read_chunk
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.sglang.launching import UNPATCHED, dynamic, serve, serve_with
from tests.sglang.stored_layout import assert_describes_the_models_kv
from tests.waiting import until

pytestmark = pytest.mark.full

PROMPT, OTHER = three_blocks(0), three_blocks(1)
YAML = """\
kv_connector_extra_config:
  ucm_connector_name: UcmPipelineStore
  ucm_connector_config:
    storage_backends: {store}
"""


def layout(name):
    copies = "direct" if name == "page_first_direct" else "kernel"
    return ("--hicache-mem-layout", name, "--hicache-io-backend", copies)


def test_a_server_with_no_patches_shares_what_it_safely_can(model, store, tmp_path):
    flags = dynamic(storage_backends=store, chunk_tokens=512)
    with serve_with(model, tmp_path, *flags, env=UNPATCHED) as first:
        assert len(save(first, model, store, PROMPT)) == 3
        assert "chunk_tokens has no effect on saves without ENABLE_UCM_PATCH=1" in first.log

    copy = shutil.copytree(model, tmp_path / "another path")
    tuned = merged(tmp_path / "tuned", model, make_adapter(tmp_path / "adapter", model, 0))
    (tmp_path / "ucm.yaml").write_text(YAML.format(store=store))
    env = UNPATCHED | {"UNIFIEDCACHE_CONFIG_FILE": "ucm.yaml"}
    with serve_with(copy, tmp_path, *dynamic(), env=env) as second:
        assert "applied hicache" not in second.log
        assert "without ENABLE_UCM_PATCH=1, no request can opt out" in second.log
        assert hit(second, model, PROMPT, cache_salt="a") == 0
        second.flush()  # the oldest release has prefetched the unsalted pages, but not used them
        assert hit(second, model, PROMPT) == 3 * BLOCK
        assert hit(second, model, OTHER, cache_salt="a") == 0
        save(second, model, store, three_blocks(2))
        second.flush()
        assert hit(second, model, OTHER) == 0

        second.flush()
        second.command("/update_weights_from_disk", model_path=str(tuned))
        assert hit(second, tuned, PROMPT) == 0


@pytest.mark.parametrize(
    ("kind", "name", "pipeline"),
    [
        ("dense", "layer_first", "Cache|Posix"),
        ("dense", "page_first", "Cache|Compress|Posix"),
        ("dense", "page_first_direct", "Posix"),
        ("dense", "page_head", "Posix"),
        ("mla", "layer_first", "Posix"),
        ("mla", "page_first_direct", "Compress|Posix"),
    ],
)
def test_each_layout_and_pipeline_hits(model_of, store, kind, name, pipeline):
    model = model_of(kind)
    with serve(model, store, *layout(name), store_pipeline=pipeline) as server:
        files = save(server, model, store, PROMPT)
        server.flush()
        hit(server, model, OTHER)  # this overwrites the host pages that PROMPT had
        assert hit(server, model, PROMPT) == 3 * BLOCK
    (manifest,) = store.glob("*/*/manifest.json")
    (rank,) = json.loads(manifest.read_text())["fields"]["ranks"]
    assert rank["kv_layout"]["kv"]["layout"] == name
    if kind == "mla":
        (array,) = json.loads(read_chunk(files[0])[0])["arrays"]
        assert (array["layers"], array["channels"]) == (
            [0, 1, 2, 3],
            [["latent", 48], ["rotary", 16]],
        )
    elif "Compress" not in pipeline:
        assert_describes_the_models_kv(files, model, PROMPT[: 3 * BLOCK])


def test_states_hit_in_the_other_layout_that_has_them(model_of, store):
    model = model_of("short convolution")
    with serve(model, store, *layout("page_first_direct"), hybrid=True) as server:
        server.ask(PROMPT, 1)
        server.await_saved(len(PROMPT) + 1)
        server.flush()
        hit(server, model, OTHER)
        assert hit(server, model, [*PROMPT, 7, 9]) == len(PROMPT)


def test_the_memory_stage_alone_hits(model, tmp_path):
    flags = backend({"store_pipeline": "Cache", "cache_buffer_capacity_gb": 0.1})
    with serve_with(model, tmp_path, *flags) as server:
        assert hit(server, model, PROMPT) == 0
        server.await_saved(3)
        server.flush()
        hit(server, model, OTHER)
        assert hit(server, model, PROMPT) == 3 * BLOCK


def test_latent_pages_are_stored_once_for_all_ranks(model_of, store):
    model = model_of("mla")
    with serve(model, store, ranks=2) as server:
        save(server, model, store, PROMPT)
        server.flush()
        assert list(map(shard_of, block_files(store))) == 3 * [0]
        hit(server, model, OTHER)
        assert hit(server, model, PROMPT) == 3 * BLOCK


def test_a_fine_tune_in_the_same_place_misses(model, store, tmp_path):
    place = shutil.copytree(model, tmp_path / "model")
    with serve(place, store) as first:
        save(first, model, store, PROMPT)
    tuned = merged(tmp_path / "tuned", model, make_adapter(tmp_path / "adapter", model, 0))
    shutil.copytree(tuned, place, dirs_exist_ok=True)
    with serve(place, store) as second:
        assert hit(second, tuned, PROMPT) == 0


def test_an_image_keeps_its_request_out_of_the_store(model_of, store):
    model, text = model_of("vision"), [token % IMAGE_TOKEN for token in PROMPT]
    picture = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(picture, "PNG")
    image = {"image_data": base64.b64encode(picture.getvalue()).decode()}
    with serve(model, store, env={"SGLANG_DISABLED_MODEL_ARCHS": ""}) as server:
        assert server.ask([IMAGE_TOKEN, *text], 1, **image)[2] == 0
        assert len(save(server, model, store, text)) == len(block_files(store)) == 3
        server.flush()
        assert server.ask([*text, IMAGE_TOKEN, 1], 1, **image)[2] == 0
        assert hit(server, model, text) == 3 * BLOCK


if not has_model("CLIPVisionModel"):  # older releases cannot serve our vision model at all
    del test_an_image_keeps_its_request_out_of_the_store


def test_a_running_server_takes_the_backend_once_its_cache_is_empty(model, store, tmp_path):
    def attach(**more):
        extra = json.dumps({"storage_backends": str(store), "chunk_tokens": BLOCK})
        more |= {"hicache_storage_backend_extra_config_json": extra}
        server.command("/hicache/storage-backend", "PUT", hicache_storage_backend="ucm", **more)

    with serve_with(model, tmp_path, "--enable-hierarchical-cache") as server:
        hit(server, model, OTHER)
        until(lambda: "call /flush_cache" in refusal_of(attach))
        server.flush()
        attach()
        attach(hicache_storage_prefetch_policy="wait_complete")
        save(server, model, store, PROMPT)
        server.flush()
        assert hit(server, model, PROMPT) == 3 * BLOCK


def refusal_of(call):
    with pytest.raises(urllib.error.HTTPError) as refused:
        call()
    return refused.value.read().decode()


def test_adapters_are_refused_with_no_patches(model, store, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model, 0)
    flags = ("--enable-lora", "--lora-backend", "torch_native", "--lora-paths", adapter)
    server = serve_with(model, tmp_path, *dynamic(storage_backends=store), *flags, env=UNPATCHED)
    with pytest.raises(StartError, match=r"LoRA adapters \(--enable-lora\) only with"), server:
        pass


def test_several_tokenizer_workers_pass_an_opt_out_on_or_the_start_warns(model, store):
    with serve(model, store, "--tokenizer-worker-num", 2) as server:
        hit(server, model, PROMPT, kv_transfer_params={"ucm_save": False})
        server.flush()
        warns = "with --tokenizer-worker-num above 1" in server.log
    assert len(block_files(store)) == (3 if warns else 0)
