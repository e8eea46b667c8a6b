"""The table of SGLang's settings is complete, and a launch does what the table says."""

import argparse
import dataclasses
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.block_files import block_files
from tests.cpu_engines.adapters import make_adapter
from tests.cpu_engines.models import Answer
from tests.cpu_engines.serving import StartError
from tests.scenarios.asking import NEW_TOKENS, three_blocks
from tests.sglang.launching import serve
from tests.waiting import until
from ucm_adapt.compat import matrix
from ucm_adapt.compat.settings import launch
from ucm_adapt.compat.settings.table import Entry, table_of
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.sglang.runtime import engine_settings
from ucm_adapt.sglang.startup import support, unused_backend
from ucm_adapt.sglang.startup.model_support import require_plain_attention
from ucm_adapt.sglang.storage.pages import KV

TABLE = table_of("sglang")
PROMPT = three_blocks(0)


def test_every_setting_and_value_of_the_installed_release_is_classed():
    covered = {name for name, group in namespace_of(ServerArgs).items() if TABLE.covers(group)}
    assert "kv_cache_dtype" in covered
    assert not covered - {entry.setting for entry in TABLE.rules}
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    values = {
        Entry(action.dest, str(value))
        for action in parser._actions
        if action.dest in covered and Entry(action.dest) not in TABLE.rules
        for value in action.choices or ()
    }
    assert Entry("kv_cache_dtype", "fp8_e4m3") in values
    assert not values - TABLE.rules.keys()


def outcome_of(**flags):
    """Returns what the table refuses, and what it adds to the namespace, for these flags."""
    ranks = [{"kv_layout": {KV: {"format": None}}}]
    with (
        get_context().override_server_args(**flags),
        mock.patch.object(engine_settings, "is_first"),
    ):
        return engine_settings.refused(), engine_settings.namespace_fields(ranks)


def test_harmless_flags_add_nothing():
    assert outcome_of() == ([], {})
    assert outcome_of(schedule_policy="lpm", hicache_storage_backend="ucm", port=1) == ([], {})


def test_refused_and_keyed_flags_are_named():
    assert outcome_of(enable_linear_replayssm=True)[0] == ["--enable-linear-replayssm"]
    assert outcome_of(kv_cache_dtype="nvfp4")[0] == ["--kv-cache-dtype nvfp4"]
    keyed = {"settings": {"ep_dispatch_algorithm": "fake"}}
    assert outcome_of(ep_dispatch_algorithm="fake") == ([], keyed)


REFUSED_BY_SUPPORT = [
    entry
    for entry, rule in TABLE.rules.items()
    if rule.by == "support" and entry.setting in namespace_of(ServerArgs)
    # Refusing mxfp8 depends on the model too, so test_refusals.py covers it.
    if entry.value != "mxfp8"
]


@pytest.mark.parametrize("entry", REFUSED_BY_SUPPORT, ids=str)
def test_what_other_code_is_said_to_refuse_is_refused(entry):
    flags = {entry.setting: entry.value or True}
    flags["enable_hierarchical_cache"] = entry.setting != "dllm_algorithm"  # as SGLang sets it
    flags["disable_radix_cache"] = entry.setting in ("disable_radix_cache", "enable_mis")
    named = entry.value or TABLE.flag(entry.setting)
    with (
        get_context().override_server_args(**flags),
        get_parallel().override(pp_size=1, attn_cp_size=1, attn_tp_size=1),  # there are no ranks
        pytest.raises(UnsupportedError, match=named),
    ):
        unused_backend.require_hicache_flags()
        require_plain_attention([entry.value or ""])
        scheduler = SimpleNamespace(
            server_args=ServerArgs(model_path="dummy", **flags),
            spec_algorithm=SpeculativeAlgorithm.NONE,
            enable_lora=False,
        )
        raise UnsupportedError(support._refused_flags(scheduler))


def test_an_unclassed_flag_is_keyed_unless_it_has_its_default(monkeypatch):
    rules = {e: rule for e, rule in TABLE.rules.items() if e.setting != "mamba_track_interval"}
    monkeypatch.setattr(launch, "table_of", lambda _: dataclasses.replace(TABLE, rules=rules))
    assert outcome_of() == ([], {})
    assert list(outcome_of(mamba_track_interval=512)[1]["settings"]) == ["mamba_track_interval"]


@pytest.mark.full
def test_a_refused_flag_stops_a_server(model_of, store):
    server = serve(model_of("dense"), store, "--enable-linear-replayssm")
    with pytest.raises(StartError, match="cannot cache --enable-linear-replayssm"), server:
        pass


def cold_answer(server, store, **fields):
    """Returns the answer to a request that has to miss, once its pages are saved."""
    before = len(block_files(store))
    *answer, stored = server.ask(PROMPT, NEW_TOKENS, **fields)
    assert stored == 0
    until(lambda: len(block_files(store)) >= before + 3)
    return Answer(*answer)


SCALED_EMBEDDINGS_MODEL = """
from sglang.srt.models import qwen3

class Qwen3ForCausalLM(qwen3.Qwen3ForCausalLM):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model.embed_tokens.register_forward_hook(lambda _, __, output: 30 * output)

EntryClass = Qwen3ForCausalLM
"""


@pytest.mark.full
def test_other_code_for_the_model_misses(model_of, store, tmp_path):
    (tmp_path / "scaled").mkdir()
    (tmp_path / "scaled/__init__.py").touch()
    (tmp_path / "scaled/model.py").write_text(SCALED_EMBEDDINGS_MODEL)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    model = model_of("dense")
    with serve(model, store) as server:
        usual = cold_answer(server, store)
    external = {"SGLANG_EXTERNAL_MODEL_PACKAGE": "scaled", "PYTHONPATH": path}
    with serve(model, store, env=external) as server:
        assert not cold_answer(server, store).matches(usual)


@pytest.mark.full
def test_an_adapter_misses_where_other_parts_of_it_are_used(model_of, store, tmp_path):
    model = model_of("dense")
    adapter = make_adapter(tmp_path / "adapter", model, 0)
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": "all-linear"}))
    flags = ("--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"a={adapter}")

    def answer_with(*modules):
        with serve(model, store, *flags, "--lora-target-modules", *modules) as server:
            return cold_answer(server, store, lora_path="a")

    try:
        partial = answer_with("qkv_proj")
    except ConnectionError:
        # An older release crashes if it is to use only part of an adapter, and saves nothing.
        assert matrix.installed_release("sglang") < matrix.load()["sglang"].tested[-1]
        (log,) = store.parent.glob("server-*.log")
        assert "Cannot find target module name" in log.read_text() and not block_files(store)
    else:
        assert not partial.matches(answer_with("qkv_proj", "o_proj"))
