"""`ucm_sparse_config`, which is read without torch."""

from pathlib import Path

import pytest

from ucm_adapt.config import environment_warnings, read_file, read_mapping, sparse
from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse.config import Budget, SparseConfig

KVSTAR = """
  KVStarMultiStep:
    init_window_sz: 2
    local_window_sz: 3
    sparse_ratio: 0.25
    retrieval_stride: 8
    blk_repre_dim_prune_ratio: 0.5
    blk_repre_inner_token_merge: 4
"""


@pytest.fixture
def read(tmp_path):
    def read(value):
        file = tmp_path / "ucm.yaml"
        file.write_text(f"store_pipeline: Cache\nucm_sparse_config: {value}")
        return read_file(file)

    return read


def test_upstreams_settings_are_read_and_printed_back(read):
    settings = read(KVSTAR)
    options = {"blk_repre_dim_prune_ratio": 0.5, "blk_repre_inner_token_merge": 4}
    assert settings.sparse == SparseConfig("KVStarMultiStep", Budget(0.25, 2, 3, 4, 8), options)
    assert settings.warnings == () and read_mapping(settings.as_mapping()) == settings


@pytest.mark.parametrize("value", ["{GSA: {}}", "\n  GSA:\n"])
def test_a_method_needs_no_settings(read, value):
    assert read(value).sparse == SparseConfig("GSA", Budget(min_blocks=128))


@pytest.mark.parametrize("value", ["", "{}"])
def test_no_method_means_dense_attention(read, value):
    assert read(value).sparse is None


def test_a_second_method_is_warned_about(read):
    settings = read("{ESA: {}, GSA: {}}")
    (warning,) = settings.warnings
    assert settings.sparse.method == "ESA" and "GSA has no effect" in warning


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("ESA", ':2: ucm_sparse_config needs a method, as in "ESA: {}"'),
        ("{esa: {}}", 'unknown method "esa" .* did you mean "ESA"'),
        ("{sparse_ratio: 0.3}", 'unknown method "sparse_ratio" .* use ESA, GSA'),
        ("{Blend: {}}", "Blend is not supported"),
        ("{ESA: 0.3}", 'ESA needs "key: value" entries'),
        ("\n  ESA:\n    sparse_ratio: 30", ":4: sparse_ratio must be a number from 0 to 1"),
        ("{ESA: {local_window_sz: 0}}", "local_window_sz must be a whole number from 1"),
        ("{ESA: {blk_repre_inner_token_merge: 2}}", 'unknown key "blk_repre.* in ESA'),
    ],
)
def test_a_mistake_is_named(read, value, message):
    with pytest.raises(ConfigError, match=message):
        read(value)


@pytest.mark.parametrize(("blocks", "kept"), [(2, 2), (4, 3), (10, 3), (11, 4), (500, 150)])
def test_the_budget_is_the_ratio_rounded_up_and_at_least_the_windows(blocks, kept):
    assert Budget(sparse_ratio=0.3).kept(blocks) == kept


def test_upstreams_switch_is_warned_about_only_without_a_method(monkeypatch):
    monkeypatch.setenv("ENABLE_SPARSE", "1")
    assert environment_warnings(sparse=True) == []
    assert environment_warnings() == ["ENABLE_SPARSE has no effect: it needs ucm_sparse_config"]


def test_the_manual_has_each_setting():
    manual = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
    keys = [*sparse.BUDGET, *(key for section in sparse.OPTIONS.values() for key in section)]
    assert [key for key in keys if f"`{key}`" not in manual] == []
