"""The connector handles vllm-ascend's tensors, specs and connector names.

The tests rebuild those on a CPU, after vllm-ascend's source.
"""

import contextlib
import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from tests.cpu_engines.server import connector
from tests.engines.support.harness import BLOCK, patches
from tests.engines.support.oracle import prompt
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.vllm.connector import UCMConnector
from ucm_adapt.vllm.metrics import Stats
from ucm_adapt.vllm.worker.tensors import Tensors

PROMPT = prompt(4 * BLOCK + 5)
PACKAGE = "vllm_ascend.distributed.kv_transfer.kv_pool.ucm_connector"
ROTARY_CHANNELS = 16


class Pieces(tuple):
    """A layer's tuple, which the oracle indexes as one `[blocks, heads, tokens, channels]`."""

    heads_first = False

    def dim(self):
        return 4

    @property
    def shape(self):
        return (*self._views[0].shape[:3], sum(piece.shape[3] for piece in self))

    def __getitem__(self, index):
        return torch.cat([view[index] for view in self._views], dim=-1)

    def __setitem__(self, index, value):
        parts = torch.as_tensor(value).float().expand_as(self[index])
        widths = [piece.shape[3] for piece in self]
        for view, part in zip(self._views, parts.split(widths, dim=-1), strict=True):
            view[index] = part

    @property
    def _views(self):
        return [piece if self.heads_first else piece.transpose(1, 2) for piece in self]


def pairs(template, second=None, heads_first=False, share_pages=False):
    """With `share_pages`, a block's K and V lie in one padded page, as in a hybrid's cache."""

    def pair(tensor):
        blocks, heads, tokens, channels = (tensor if tensor.dim() == 4 else tensor[:, None]).shape
        widths = (channels // 2,) * 2 if second is None else (channels - second, second)
        inner = (heads, tokens) if heads_first else (tokens, heads)
        sizes = [heads * tokens * width for width in widths]
        pages = torch.full((blocks, sum(sizes) + 64), torch.nan).split([*sizes, 64], dim=1)
        pieces = Pieces(
            (page if share_pages else page.contiguous()).view(blocks, *inner, width)
            for page, width in zip(pages, widths, strict=False)
        )
        pieces.heads_first = heads_first
        return pieces

    return {name: pair(tensor) for name, tensor in template.tensors.items()}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("dense", {}),
        ("dense", {"heads_first": True}),
        ("dense", {"share_pages": True}),
        ("mla", {"second": ROTARY_CHANNELS}),
        ("mla", {"second": ROTARY_CHANNELS, "share_pages": True}),
        ("mla", {"second": 0}),
    ],
)
@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.usefixtures("patched")
def test_a_pair_of_tensors_comes_back_byte_for_byte(start, template, layout, use_layerwise):
    tensors = functools.partial(pairs, template, **layout)
    start(tensors=tensors).answer(PROMPT)
    restarted = start(tensors=tensors, use_layerwise=use_layerwise)
    assert restarted.answer(PROMPT, 3).cached_tokens == 4 * BLOCK


def test_each_order_has_a_namespace_of_its_own(start, template):
    layouts = [None, lambda: pairs(template), lambda: pairs(template, heads_first=True)]
    assert [start(tensors=tensors).answer(PROMPT).cached_tokens for tensors in layouts] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["mla"])
def test_tiled_latents_have_a_namespace_of_their_own(start):
    settings = [{}, {"enable_kv_nz": False, "other": 1}, {"enable_kv_nz": True}]
    hits = [
        start(changes={"additional_config": each}).answer(PROMPT).cached_tokens for each in settings
    ]
    assert hits == [0, 4 * BLOCK, 0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda k, v: (k, v[..., :-1]), "bytes a block in K and V together"),
        (lambda k, v: (k, v[:-1]), "expected 512 blocks"),
        (lambda k, v: (k, v.flatten(2)), r"expected \[blocks, tokens, heads, channels\]"),
        (lambda k, v: (k, v.view(-1, 2, 2, v.shape[3])), "heads cannot be told from its tokens"),
        (lambda k, v: (k, v, k, v), "4 tensors"),
    ],
)
def test_a_tuple_that_is_not_understood_is_refused(start, template, change, named):
    tensors = {name: change(*iter(pair)) for name, pair in pairs(template).items()}
    with pytest.raises(UnsupportedError, match=named):
        start(tensors=lambda: tensors)


def test_kv_can_be_on_any_one_device():
    def on(device):
        shape = {"shape": (1,), "stride": lambda: (1,), "dtype": torch.float16}
        return mock.Mock(torch.Tensor, device=torch.device(device), **shape)

    assert Tensors({"layer": (on("xpu:1"), on("xpu:1"))}).device == torch.device("xpu:1")
    with pytest.raises(UnsupportedError, match="on xpu:0 and xpu:1"):
        Tensors({"layer": (on("xpu:0"), on("xpu:1"))})


@pytest.mark.parametrize(
    ("kind", "name", "is_accepted"),
    [
        ("dense", "FullAttentionSpec", True),
        ("mla", "AscendMLAAttentionSpec", True),
        ("mla", "AscendSFAIndexerCacheSpec", False),
    ],
)
def test_only_its_specs_of_plain_layers_are_accepted(
    start, template, monkeypatch, name, is_accepted
):
    def as_ascends(spec):
        kind = type(name, (type(spec),), {"__module__": "vllm_ascend.core.kv_cache_interface"})
        fields = (field.name for field in dataclasses.fields(spec) if field.init)
        return kind(**{field: getattr(spec, field) for field in fields})

    config = copy.deepcopy(template.worker_kv_config)
    (group,) = config.kv_cache_groups
    if hasattr(group, "kv_cache_specs"):
        group.kv_cache_specs.update({n: as_ascends(s) for n, s in group.kv_cache_specs.items()})
    else:
        group.kv_cache_spec = as_ascends(group.kv_cache_spec)
    monkeypatch.setattr(template, "worker_kv_config", config)
    with contextlib.nullcontext() if is_accepted else pytest.raises(UnsupportedError, match=name):
        assert [start().answer(PROMPT).cached_tokens for _ in range(2)] == [0, 4 * BLOCK]


@pytest.fixture
def registered():
    """Fills the connector registry as vllm-ascend's plugin does.

    The module that the plugin registers cannot be imported here either.
    """
    with mock.patch.dict(KVConnectorFactory._registry):
        for name in ("UCMConnector", "UCMConnectorV1"):
            KVConnectorFactory._registry.pop(name, None)
            KVConnectorFactory.register_connector(name, f"{PACKAGE}.connector", "UCMConnectorV1")
        yield


@pytest.mark.usefixtures("registered", "patched")
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("UCMConnector", None),
        ("UCMConnectorV1", None),
        ("UCMConnectorV1", PACKAGE),
        ("UCMConnectorV1", f"{PACKAGE}.connector"),
    ],
)
def test_its_names_for_the_connector_lead_to_ours(store, name, module):
    config = connector({"storage_backends": str(store)}, module) | {"kv_connector": name}
    assert KVConnectorFactory.get_connector_class(KVTransferConfig(**config)) is UCMConnector


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("is_patched", [True, False])
def test_a_multi_connector_finds_our_stats_only_with_its_patch(is_patched):
    snapshot = {"counts": {"a": 1}}
    # Older releases send a child's stats whole, and newer ones only their data.
    with (
        patches(without=[] if is_patched else ["find_for_stats"]),
        contextlib.nullcontext() if is_patched else pytest.raises(ModuleNotFoundError),
    ):
        stats = MultiConnector.build_kv_connector_stats({"UCMConnector": {"data": snapshot}})
        assert isinstance(stats.data["UCMConnector"], Stats)
