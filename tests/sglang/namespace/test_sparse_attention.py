"""What a model with an indexer or compressed pools adds to the namespace, and no other does."""

from unittest import mock

from sglang.srt.runtime_context import get_context

from ucm_adapt.sglang.namespace.sparse_attention import rank_fields
from ucm_adapt.sglang.runtime import engine_settings

SPARSE = ["kv", "indexer"]


def test_only_sglangs_own_variables_count_and_only_off_their_defaults(monkeypatch):
    plain = rank_fields(SPARSE, "cpu")
    monkeypatch.setenv("SGLANG_MINIMAX_API_KEY", "secret")
    monkeypatch.setenv("SGLANG_OPT_USE_ONLINE_COMPRESS", "0")
    assert rank_fields(SPARSE, "cpu") == plain
    monkeypatch.setenv("SGLANG_OPT_USE_ONLINE_COMPRESS", "1")
    assert rank_fields(SPARSE, "cpu") != plain
    assert rank_fields(["kv", "swa", "mamba", "draft"], "cpu") == {}


def test_a_flag_for_sparse_attention_is_keyed_only_where_it_acts():
    ranks = [{"kv_layout": {"kv": {"format": None}}}]
    with (
        get_context().override_server_args(dsa_prefill_backend="trtllm"),
        mock.patch.object(engine_settings, "is_first"),
    ):
        assert engine_settings.namespace_fields(ranks, has_sparse_attention=False) == {}
        keyed = engine_settings.namespace_fields(ranks, has_sparse_attention=True)
    assert keyed["settings"]["dsa_prefill_backend"] == "trtllm"
