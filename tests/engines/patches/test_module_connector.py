"""Tests vLLM's own classes with and without each patch of the `connector` module."""

import contextlib
import errno
import inspect
from unittest import mock

import pytest
from PIL import Image
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from tests.block_files import block_files
from tests.cpu_engines.adapters import make_adapter
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.server import UPSTREAM_MODULE, connector
from tests.engines.support.harness import BLOCK, is_needed, patches
from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.errors import ConfigError, UcmError
from ucm_adapt.vllm.connector import UCMConnector
from ucm_adapt.vllm.scheduler.bypass import uncovered_input
from ucm_adapt.vllm.worker import weights

PROMPT = prompt(2 * BLOCK + 1)


def resolve(config):
    return KVConnectorFactory.get_connector_class(KVTransferConfig(**config))


@pytest.mark.parametrize("module_path", [None, UPSTREAM_MODULE])
def test_the_connector_is_found_only_with_its_patch(store, module_path):
    config = connector({"storage_backends": str(store)}, module_path)
    with patches():
        assert resolve(config) is UCMConnector
    with pytest.raises((ValueError, ModuleNotFoundError), match=r"UCMConnector|'ucm'"):
        resolve(config)


def test_other_connectors_are_found_as_before():
    with patches():
        found = resolve({"kv_connector": "MultiConnector", "kv_role": "kv_both"})
    assert found.__name__ == "MultiConnector"


def test_upstreams_other_connectors_are_refused_by_name():
    config = connector({}, "ucm.integration.vllm.blend_connector")
    with patches(), pytest.raises(ConfigError, match="no UCMBlendConnector"):
        resolve(config | {"kv_connector": "UCMBlendConnector"})


@pytest.mark.parametrize("patch", [None, "gather_child_handshakes", "deliver_child_handshakes"])
def test_two_children_with_handshakes_need_their_patches(start, two_children, patch):
    fails = is_needed("connector", patch)
    with patches(without=[patch]), pytest.raises(UcmError) if fails else contextlib.nullcontext():
        assert [start(kv_transfer=two_children).answer(PROMPT).cached_tokens for _ in "12"] == [
            0,
            2 * BLOCK,
        ]


def reload(template):
    template.worker.reload_weights()


def update_sparsely(template):
    """Imitates a live weight update. Such an update can miss every sample, as this one does."""
    with mock.patch.multiple(
        template.worker.worker, weight_transfer_engine=mock.Mock(), _weight_update_active=True
    ):
        template.worker.update_weights({})


def scale_by_rpc(template):
    template.core.collective_rpc(lambda worker: next(worker.get_model().parameters()).data.mul_(2))


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize(
    ("change", "patch"),
    [
        (reload, "notice_weight_reload"),
        (update_sparsely, "notice_weight_update"),
        (scale_by_rpc, "recheck_weights_after_rpc"),
    ],
)
def test_new_weights_get_a_private_namespace_only_with_their_patch(
    start, template, change, patch, patched
):
    engine = start()
    engine.answer(PROMPT)
    try:
        with patches(without=[] if patched else [patch]):
            template.core.collective_rpc(lambda worker: None)
            assert engine.answer(PROMPT).cached_tokens == 2 * BLOCK
            change(template)
        # The first request is planned before the scheduler side hears of the new weights.
        with contextlib.nullcontext() if patched else pytest.raises(WrongKV):
            hits = [engine.answer(PROMPT, identity="new").cached_tokens for _ in range(3)]
            assert hits[0] == 0 and hits[2] == 2 * BLOCK
    finally:
        reload(template)
    assert start().answer(PROMPT).cached_tokens == 2 * BLOCK


@pytest.mark.usefixtures("patched")
def test_the_engines_read_only_calls_have_no_weights_read(start, template):
    engine, core = start(), template.core
    with mock.patch.object(weights, "fingerprint_model", wraps=weights.fingerprint_model) as read:
        core.collective_rpc("get_model_inspection")
        if hasattr(core, "is_inference_ready"):  # the Rust front end's readiness probe
            assert core.is_inference_ready()
        engine.answer(PROMPT)
        read.assert_not_called()
        core.collective_rpc("apply_model", args=(lambda model: None,))
        engine.answer(PROMPT)
        read.assert_called()


@pytest.mark.usefixtures("patched")
def test_what_was_saved_on_top_of_old_weights_kv_goes_with_vllms_cache(start, template):
    engine, longer = start(prefix_caching=True), PROMPT + prompt(2 * BLOCK, seed=1)
    engine.answer(PROMPT)
    reload(template)
    engine.answer(prompt(3))
    assert engine.answer(longer).cached_tokens == 2 * BLOCK
    for cached_tokens in (0, 4 * BLOCK):
        assert engine.scheduler.reset_prefix_cache()
        assert engine.answer(longer, identity="new").cached_tokens == cached_tokens


@pytest.mark.parametrize("patched", [True, False])
def test_a_reset_passes_pending_saves_only_with_its_patch(start, patched):
    engine = start(prefix_caching=True)
    engine.run_until(engine.add(PROMPT).request.is_finished)
    with patches(without=[] if patched else ["reset_past_saves"]):
        assert engine.scheduler.reset_prefix_cache() is patched
    assert engine.used_blocks == 2
    engine.drain()
    assert engine.answer(PROMPT).cached_tokens == 2 * BLOCK
    assert engine.ranks[0].transfers.load_counts.total() == (2 if patched else 0)


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("load", ["under way", "failing", "done", "aborted"])
@pytest.mark.parametrize("kind", ["dense", "mixed"])
def test_a_forced_reset_passes_a_waiting_load_only_with_its_patch(start, template, load, patched):
    tokens = prompt(6 * template.block_size + 5)
    with patches(without=[] if patched else ["reset_past_loads"]):
        start().answer(tokens)
        engine = start(prefix_caching=True)
        engine.answer(tokens[: 2 * template.block_size + 1])
        engine.ranks[0].faults.inject("read", hang=load != "done")
        job = engine.add(tokens, 3)
        engine.run_until(lambda: engine.used_blocks)
        if load == "done":
            engine.run_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
        elif load == "aborted":
            engine.abort(job)
        with contextlib.nullcontext() if patched else pytest.raises(RuntimeError, match="reset"):
            for _ in ("pause", "sleep"):
                assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        if load == "failing":
            engine.ranks[0].faults.inject("read", error=errno.EIO)
        else:
            engine.heal()
        engine.drain()
    assert not (patched and job.cached_tokens), "KV from before the reset was used"


@pytest.mark.usefixtures("patched")
def test_a_forced_reset_takes_back_a_load_that_has_no_room_to_run(start):
    stored = prompt(4 * BLOCK) + prompt(3 * BLOCK, seed=1)
    start().answer(stored[: 4 * BLOCK + 1])
    engine = start(blocks=12, prefix_caching=True)
    engine.ranks[0].faults.inject("read", hang=True)
    job = engine.add(stored)
    engine.run_until(lambda: engine.used_blocks)
    pool = engine.scheduler.kv_cache_manager.block_pool
    others = pool.get_new_blocks(pool.get_num_free_blocks())
    engine.heal()
    engine.run_until(lambda: job.request.status == RequestStatus.WAITING)
    pool.free_blocks(others)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert job.cached_tokens == 0


@pytest.mark.usefixtures("patched")
def test_a_pause_lasts_until_no_load_can_write(start):
    start().answer(PROMPT)
    engine = start()
    engine.ranks[0].faults.inject("read", hang=True)
    job = engine.add(PROMPT)
    engine.run_until(lambda: engine.used_blocks)
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert engine.scheduler.has_requests()
    engine.heal()
    engine.run_until(lambda: not engine.scheduler.has_requests())
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.drain()
    assert job.cached_tokens == 2 * BLOCK


@pytest.mark.parametrize("without", [[], ["hash_adapter"], ["hash_adapter_checkpoint"]])
def test_an_adapter_is_cached_only_with_its_patches(model, store, tmp_path, without):
    request = LoRARequest("name", 1, str(make_adapter(tmp_path / "adapter", model, seed=1)))
    options = {"enable_lora": True, "enable_prefix_caching": False}
    with (
        patches(without=without),
        running_llm(model, store, **options) as engine,
    ):
        hits = [engine.ask(PROMPT, 1, lora_request=request)[1] for _ in range(2)]
    assert hits == [0, 0 if without else 2]


def test_no_adapter_is_hashed_for_a_launch_without_us(model, tmp_path):
    request = LoRARequest("name", 1, str(make_adapter(tmp_path / "adapter", model, seed=1)))
    with (
        patches(),
        mock.patch("ucm_adapt.vllm.worker.lora.record") as record,
        in_process(model, enable_lora=True) as llm,
    ):
        assert llm.llm_engine.add_lora(request)
    record.assert_not_called()


@pytest.mark.parametrize("patched", [True, False])
def test_a_sleep_stores_none_of_the_memory_that_it_loses(model, store, patched):
    fails = not patched and is_needed("connector", "drain_before_sleep")
    with (
        patches(without=[] if patched else ["drain_before_sleep"]),
        running_llm(model, store, enable_sleep_mode=True) as engine,
    ):
        engine.ask(PROMPT, 1, settle=False)
        engine.core.model_executor.collective_rpc("sleep")
        engine.core.model_executor.collective_rpc("wake_up")
        engine.settle()
    assert len(block_files(store)) == (2 if fails else 0)


def a_named_image_and_another():
    items = MultiModalDataParser().parse_mm_data({"image": 2 * [Image.new("RGB", (8, 8))]})
    return ProcessorInputs([1], items, {"image": ["cat", None]}, {"max_pixels": 64})


def bypasses(identifier):
    image = MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(0, 1))
    request = Request("r", [1], SamplingParams(), None, mm_features=[image])
    return uncovered_input(request) is not None


@pytest.mark.parametrize("patched", [True, False])
def test_a_named_image_bypasses_only_with_its_patch(patched):
    inputs = a_named_image_and_another()
    algorithm = ["sha256"] * (
        "hash_algorithm" in inspect.signature(inputs.get_mm_hashes).parameters
    )
    with patches(without=[] if patched else ["mark_named_media"]):
        hashes = inputs.get_mm_hashes("model", *algorithm)["image"]
        assert list(map(bypasses, hashes)) == [patched, False]


@pytest.mark.parametrize("patched", [True, False])
def test_a_named_image_that_its_model_hashes_again_bypasses_only_with_its_patch(patched):
    from vllm.model_executor.models.deepseek_vl2 import DeepseekVL2MultiModalProcessor as Processor

    is_rehashed = "_get_mm_hashes" in vars(Processor)
    assert is_rehashed == is_needed("connector", "mark_rehashed_media")
    if is_rehashed:
        processor = object.__new__(Processor)
        processor.info = mock.Mock(model_id="model")
        processor.info.ctx.get_mm_config().mm_hasher_algorithm = "sha256"
        with patches(without=[] if patched else ["mark_rehashed_media"]):
            hashes = processor._get_mm_hashes(a_named_image_and_another())["image"]
            assert list(map(bypasses, hashes)) == [patched, False]
