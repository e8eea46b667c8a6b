"""A refused launch ends before its weights are read.

Most models here have a corrupt weights file. So a launch that reaches the loader fails with the
loader's own error, which tells it apart from a launch that we refused in time.
"""

import contextlib
import json

import pytest

from tests.cpu_engines.sglang_server import backend
from tests.sglang.launching import OURS, UNPATCHED, dynamic, log_of_failed, serve, serve_with
from ucm_adapt.compat.matrix import flag
from ucm_adapt.errors import UnsupportedError

LOADING, LOADERS_ERROR = "Load weight begin", "SafetensorError"
HOOKS = json.dumps([{"target_modules": ["absent"], "hook_factory": "builtins:dict"}])

# Another package's plugin, which the server finds in its working directory.
PLAIN_TREE = """\
def register():
    from dataclasses import replace
    from sglang.srt.mem_cache import registry

    def build(context):
        without_hicache = replace(context, enable_hierarchical_cache=False)
        return registry.default_radix_cache_factory(without_hicache)

    registry.register_radix_cache_backend("plain", build)
"""


def refusal_of(server):
    """Returns the log of a server that has to fail before it starts to load its weights."""
    log = log_of_failed(server)
    assert LOADERS_ERROR not in log
    assert LOADING not in log
    return log


def test_a_missing_directory_is_refused(corrupt_model, tmp_path):
    log = refusal_of(serve(corrupt_model(), tmp_path / "absent"))
    assert f'the directory "{tmp_path / "absent"}" does not exist; create or mount it' in log


@pytest.mark.full
def test_without_the_patch_the_loader_comes_first(corrupt_model, tmp_path):
    model, line = corrupt_model(), dynamic(storage_backends=tmp_path / "absent")
    assert "create or mount it" in refusal_of(serve_with(model, tmp_path, *line))
    log = log_of_failed(serve_with(model, tmp_path, *line, env=UNPATCHED))
    assert LOADERS_ERROR in log
    assert LOADING in log
    assert "create or mount it" not in log


@pytest.mark.full
def test_a_bad_setting_stops_every_rank(corrupt_model, store):
    log = refusal_of(serve(corrupt_model(), store, ranks=2, io_direct="maybe"))
    assert 'io_direct must be true or false, not "maybe"' in log


@pytest.mark.full
def test_one_ranks_refusal_keeps_the_other_from_its_weights(corrupt_model, store, tmp_path):
    (tmp_path / "file").touch()
    traces = {"enable_record_traces": True, "trace_directory": tmp_path / "file" / "traces"}
    log = refusal_of(serve(corrupt_model(), store, ranks=2, **traces))  # only rank 0 records
    assert "cannot record traces in" in log


@pytest.mark.full
def test_flags_and_pools_are_refused_together_with_what_to_change(corrupt_model, store):
    line = (*backend({"store_pipeline": "Cache"}), "--forward-hooks", HOOKS)
    log = refusal_of(serve_with(corrupt_model("mla"), store.parent, *line, ranks=2))
    assert "cannot cache --forward-hooks: start without it" in log
    assert "in the pipeline Cache alone: add a Posix or Mooncake stage" in log


@pytest.mark.full
def test_a_sound_launch_reaches_the_loader_and_leaves_no_files(corrupt_model, store, tmp_path):
    traces = {"enable_record_traces": True, "trace_directory": tmp_path / "traces"}
    sglangs_own = {"prefetch_threshold": 64, "tp_lcm_size": 2}
    server = serve(corrupt_model(), store, **sglangs_own, **traces)
    assert LOADING in log_of_failed(server)
    assert list(tmp_path.glob("traces/*")) == list(store.iterdir()) == []


@pytest.mark.full
def test_another_backends_launch_is_left_alone(corrupt_model, tmp_path):
    line = (*dynamic(module_path="another.backend", its_own_key=1), "--forward-hooks", HOOKS)
    assert LOADERS_ERROR in log_of_failed(serve_with(corrupt_model(), tmp_path, *line))


@pytest.mark.full
def test_a_backend_that_sglang_will_not_build_stops_the_start(corrupt_model, store):
    line = backend(OURS | {"storage_backends": store}, "dynamic")
    log = refusal_of(serve_with(corrupt_model(), store.parent, *line))
    assert "has no effect: it needs --enable-hierarchical-cache" in log


@pytest.mark.full
def test_a_cache_that_takes_our_place_stops_the_start(corrupt_model, store):
    log = refusal_of(serve(corrupt_model(), store, "--enable-flexkv"))
    assert "has no effect: --enable-flexkv puts another cache in its place" in log


@pytest.mark.full
def test_a_tree_without_hicache_stops_the_start(model, store, tmp_path):
    (tmp_path / "plain_tree.py").write_text(PLAIN_TREE)
    (tmp_path / "plain_tree-1.dist-info").mkdir()
    (tmp_path / "plain_tree-1.dist-info/METADATA").write_text("Name: plain_tree\nVersion: 1\n")
    entry = "[sglang.srt.plugins]\nplain_tree = plain_tree:register\n"
    (tmp_path / "plain_tree-1.dist-info/entry_points.txt").write_text(entry)
    log = log_of_failed(serve(model, store, "--radix-cache-backend", "plain"))
    assert "without it, because of --radix-cache-backend plain" in log


@pytest.mark.full
def test_a_model_for_which_sglang_keeps_no_prefixes_stops_the_start(model_of, store):
    flags, env = ("--model-impl", "transformers"), {"SGLANG_DISABLED_MODEL_ARCHS": ""}
    log = log_of_failed(serve(model_of("vision"), store, *flags, env=env))
    assert "has no effect: it needs SGLang's radix cache" in log


@pytest.mark.full
def test_outputs_that_a_load_does_not_restore_are_refused(corrupt_model, store):
    flags = ("--enable-return-routed-experts", "--enable-return-indexer-topk")
    log = refusal_of(serve(corrupt_model("experts"), store, *flags))
    assert all(f"cannot cache a server with {flag}: start without it" in log for flag in flags)


def test_paged_experts_are_refused_by_us_or_unknown_to_sglang(corrupt_model, store):
    log = refusal_of(serve(corrupt_model("experts"), store, "--enable-paged-experts"))
    if flag("sglang", "has_enable_paged_experts"):
        assert "cannot cache --enable-paged-experts: start without it" in log
    else:
        assert "unrecognized arguments: --enable-paged-experts" in log


@pytest.mark.full
def test_hidden_states_are_refused_with_no_patches(model, store):
    line = (*dynamic(storage_backends=store), "--enable-return-hidden-states")
    log = log_of_failed(serve_with(model, store.parent, *line, env=UNPATCHED))
    assert "--enable-return-hidden-states only with ENABLE_UCM_PATCH=1" in log


@pytest.mark.full
@pytest.mark.parametrize(
    ("pooling", "attention", "refused"),
    [
        ("LAST", "DECODER", None),
        ("MEAN", "DECODER", "MEAN pooling"),
        ("CLS", "DECODER", "CLS pooling"),
        ("LAST", "ENCODER_ONLY", "bidirectional attention"),
    ],
)
def test_an_embedding_has_to_come_from_the_last_token(pooling, attention, refused):
    import torch
    from sglang.srt.layers.pooler import Pooler, PoolingType
    from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

    from ucm_adapt.sglang.startup.model_support import require_output_of_last_token

    model = torch.nn.Sequential(
        RadixAttention(1, 8, 1.0, 1, 0, attn_type=AttentionType[attention]),
        Pooler(PoolingType[pooling], normalize=False),
    )
    with pytest.raises(UnsupportedError, match=refused) if refused else contextlib.nullcontext():
        require_output_of_last_token(model, embeds=True)
