"""A method from another package, with the manual's example in that role."""

import pytest
import torch

from tests.sparse import example
from tests.sparse.paged import BLOCK, CHANNELS, HEADS, LAYERS, Paged, decode
from ucm_adapt.config import read_mapping
from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse import method
from ucm_adapt.sparse.esa import ESA


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(example.install(tmp_path))

    def load(**settings):
        mapping = {"store_pipeline": "Cache", "ucm_sparse_config": {example.NAME: settings}}
        return method.load(read_mapping(mapping).sparse)

    return load


def test_the_method_is_found_by_name_gets_its_settings_and_chooses_blocks(load, device):
    bounds = load(sharpness=2, sparse_ratio=0.1)
    assert bounds.sharpness == 2
    paged, query = Paged(bounds, device, sparse_ratio=0.1), torch.randn(1, HEADS, CHANNELS)
    paged.begin("a")
    paged.plant("a", 11, query)
    assert paged.step([decode("a", 35 * BLOCK)], query)["a"] == [[0, 11, 33, 34]] * LAYERS


@pytest.mark.parametrize(
    ("settings", "cause"), [({"sharpnes": 2}, "'sharpnes'"), ({"sharpness": "very"}, "'very'")]
)
def test_a_bad_setting_is_named(load, settings, cause):
    with pytest.raises(ConfigError, match=f"sparse method {example.NAME}: .*{cause}"):
        load(**settings)


@pytest.mark.parametrize("summary", [lambda keys: keys.mean(dim=2), lambda keys: [keys.sum(dim=0)]])
def test_a_summary_of_another_shape_is_refused_at_the_start(device, summary):
    with pytest.raises(ConfigError, match=r"Odd\.summarise has to return a tuple"):
        Paged(type("Odd", (ESA,), {"summarise": staticmethod(summary)})(), device)
