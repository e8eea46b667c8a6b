"""A launch that we cannot serve is refused before its weights are read.

To prove that, the tests use models whose weights are unreadable.
"""

import contextlib

import pytest
import torch
from safetensors import SafetensorError
from vllm.config import DeviceConfig, KVTransferConfig

from tests.cpu_engines.drafts import make_draft
from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.server import UPSTREAM_MODULE, Server, StartError, connector
from tests.engines.support.harness import patches, ucm
from tests.engines.support.llm import configure
from ucm_adapt.compat import matrix
from ucm_adapt.errors import CompatibilityError, ConfigError, UnsupportedError

SPARSE = {"ucm_sparse_config": {"ESA": {}}}
PREFIX_LM = {
    "architectures": ["HrmTextForCausalLM"],
    "H_cycles": 1,
    "L_cycles": 2,
    "num_layers_per_stack": 1,
    "embedding_scale": 1.0,
}


def launch(model, kv_transfer, **flags):
    with in_process(model, kv_transfer_config=KVTransferConfig(**kv_transfer), **flags):
        pass


def multi(*children):
    extra = {"connectors": list(children)}
    return connector(extra) | {"kv_connector": "MultiConnector"}


@pytest.mark.parametrize("is_patched", [True, False])
@pytest.mark.parametrize(
    ("kind", "flags", "named"),
    [
        ("dense", {"runner": "pooling"}, "--runner pooling"),
        ("gated delta", {"enable_prefix_caching": False}, "--enable-prefix-caching: add it"),
    ],
)
def test_flags_are_refused_with_or_without_the_patches(
    corrupt_model, store, kind, flags, named, is_patched
):
    with (
        patches() if is_patched else contextlib.nullcontext(),
        pytest.raises(UnsupportedError, match=named),
    ):
        configure(corrupt_model(kind), ucm(store), **flags)


@pytest.mark.parametrize(
    ("is_patched", "module_path", "is_child"),
    [
        (True, None, False),
        (True, UPSTREAM_MODULE, False),
        (True, None, True),
        (False, "ucm_adapt.vllm", False),
        (False, "ucm_adapt.vllm.connector", False),
    ],
)
@pytest.mark.parametrize("backend", ["native", "simple", "lmcache"])
def test_a_flag_that_replaces_our_connector_stops_the_start(
    model, store, monkeypatch, is_patched, module_path, is_child, backend
):
    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", str(int(backend == "simple")))
    ours = connector({"storage_backends": str(store)}, module_path)
    flags = {"kv_offloading_size": 0.1}
    flags["kv_offloading_backend"] = "lmcache" if backend == "lmcache" else "native"
    with (
        patches() if is_patched else contextlib.nullcontext(),
        pytest.raises(ConfigError, match=r"--kv-offloading-size .* in place of UCMConnector"),
    ):
        configure(model, multi(ours) if is_child else ours, **flags)


@pytest.mark.usefixtures("patched")
def test_offloading_without_us_and_beside_us_is_accepted(model, store):
    offloading = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    offloading["kv_connector_extra_config"] = {"cpu_bytes_to_use": 1 << 20}
    alone = configure(model, offloading, kv_offloading_size=0.1)
    assert alone.kv_transfer_config.kv_connector == "OffloadingConnector"
    assert configure(model, multi(ucm(store), offloading)).cache_config.kv_offloading_size is None


@pytest.mark.parametrize("is_patched", [True, False])
@pytest.mark.parametrize("is_child", [False, True])
def test_a_missing_directory_is_refused(corrupt_model, store, is_patched, is_child):
    missing = ucm(store / "missing")
    with (
        patches() if is_patched else contextlib.nullcontext(),
        pytest.raises(ConfigError, match='missing" does not exist; create or mount it'),
    ):
        configure(corrupt_model(), multi(ucm(store), missing) if is_child else missing)


@pytest.mark.parametrize(
    ("without", "error"),
    [
        (["refuse_before_weights"], ConfigError),
        (["refuse_flags_early"], ConfigError),
        (["refuse_flags_early", "refuse_before_weights"], SafetensorError),
    ],
)
def test_either_patch_spares_the_weights(corrupt_model, store, without, error):
    with patches(without), pytest.raises(error):
        launch(corrupt_model(), ucm(store / "missing"))


@pytest.mark.usefixtures("patched")
def test_other_settings_that_cannot_work_are_refused(corrupt_model, store, monkeypatch):
    model = corrupt_model()
    (store / "file").touch()
    with pytest.raises(ConfigError, match="set trace_directory"):
        configure(model, ucm(store, enable_record_traces=True, trace_directory=f"{store}/file"))
    with pytest.raises(UnsupportedError, match="sparse attention cannot run with MultiConnector"):
        configure(model, multi(ucm(store, **SPARSE)))
    with pytest.raises(UnsupportedError, match=r"sparse attention .* --kv-sharing-fast-prefill"):
        configure(model, ucm(store, **SPARSE), kv_sharing_fast_prefill=True)
    monkeypatch.setenv("VLLM_USE_REROPE", "1")
    with pytest.raises(ConfigError, match="VLLM_USE_REROPE"):
        configure(model, ucm(store))


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("device", "hip", "path", "is_refused"),
    [
        ("cuda", "7.0", "batch", True),
        ("xpu", None, "kernel", True),
        ("cuda", "7.0", "auto", False),
        ("cuda", "7.0", "torch", False),
        ("cuda", None, "batch", False),
        ("cpu", None, "batch", False),
    ],
)
def test_a_copy_path_is_refused_on_a_platform_that_lacks_it(
    corrupt_model, store, monkeypatch, device, hip, path, is_refused
):
    platform = DeviceConfig("cpu")
    platform.device = torch.device(device)
    monkeypatch.setattr("vllm.engine.arg_utils.DeviceConfig", lambda **_: platform)
    monkeypatch.setattr("torch.version.hip", hip)
    refused = pytest.raises(UnsupportedError, match=f"{path} needs an NVIDIA GPU.* set it to auto")
    with refused if is_refused else contextlib.nullcontext():
        configure(corrupt_model(), ucm(store, cuda_copy=path))


def test_what_needs_the_patches_is_refused_without_them(corrupt_model, store, monkeypatch):
    model = corrupt_model()
    with pytest.raises(UnsupportedError, match="only with ENABLE_UCM_PATCH=1"):
        configure(model, ucm(store), enable_sleep_mode=True)
    monkeypatch.setenv("ENABLE_UCM_PATCH", "1")
    monkeypatch.setattr("vllm.engine.arg_utils.load_general_plugins", lambda: None)
    monkeypatch.setattr("vllm.plugins.load_general_plugins", lambda: None)
    with pytest.raises(CompatibilityError, match="VLLM_PLUGINS"):
        configure(model, ucm(store))


@pytest.mark.usefixtures("patched")
def test_a_hybrid_with_a_draft_is_refused_only_where_states_are_misplaced(
    model_of, store, tmp_path
):
    model = model_of("gated delta")
    refused = pytest.raises(UnsupportedError, match="misplaces")
    with refused if matrix.flag("vllm", "drafts_misplace_states") else contextlib.nullcontext():
        configure(model, ucm(store), speculative_config=make_draft(tmp_path / "draft", model))


@pytest.mark.usefixtures("patched")
def test_layers_are_refused_once_they_are_built(corrupt_model, store):
    with pytest.raises(UnsupportedError, match="a model whose prompt attends both ways"):
        launch(corrupt_model(**PREFIX_LM), ucm(store))


@pytest.mark.usefixtures("patched")
def test_a_launch_without_our_connector_is_untouched(corrupt_model, store):
    other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    other["kv_connector_extra_config"] = {"shared_storage_path": str(store)}
    with pytest.raises(SafetensorError):
        launch(corrupt_model(**PREFIX_LM), multi(other), enable_prefix_caching=False)


@pytest.mark.usefixtures("patched")
def test_a_hybrid_architecture_with_attention_alone_needs_no_prefix_caching(corrupt_model, store):
    layers = 4 * ["full_attention"]
    model = corrupt_model("short convolution", layer_types=layers, tie_word_embeddings=False)
    configure(model, ucm(store), enable_prefix_caching=False)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    "flags", [{"data_parallel_size_local": 0}, {"data_parallel_backend": "ray"}]
)
def test_a_front_end_needs_no_directory_if_its_engines_may_be_elsewhere(
    corrupt_model, store, flags
):
    flags |= {"data_parallel_size": 2, "data_parallel_address": "127.0.0.1"}
    configure(corrupt_model(), ucm(store / "missing"), distributed_executor_backend="mp", **flags)


@pytest.mark.full
@pytest.mark.parametrize("switch", ["1", "0"])
def test_a_server_ends_before_it_starts_an_engine(corrupt_model, store, switch):
    env = {"ENABLE_UCM_PATCH": switch}
    with (
        pytest.raises(StartError) as refused,
        Server(corrupt_model(), ucm(store / "missing"), directory=store.parent, env=env),
    ):
        pass
    assert "does not exist; create or mount it" in str(refused.value)
    assert "Initializing a V1 LLM engine" not in str(refused.value)
