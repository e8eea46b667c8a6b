"""The `kv_split` layouts, which SGLang uses for MLA on an NPU.

No server runs in them without an NPU. So these tests build SGLang's own device pool and host pool
on a CPU, and compare every byte of a page that has been through the store.
"""

import inspect

import pytest
import torch
from sglang.srt.hardware_backend.npu.memory_pool_npu import NPUMLATokenToKVPool
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.runtime_context import get_context, get_parallel

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.sglang.runtime import pools
from ucm_adapt.store import Chunk, ChunkPartition, Outcome, Store, StoreConfig
from ucm_adapt.store.address import UNTAGGED

PAGE, LAYERS = 16, 3
BUFFERS = ("k_buffer", "v_buffer", "index_k_buffer", "index_k_scale_buffer")
# The axis of the pages in each layout.
PAGE_AXES = {"page_first_kv_split": 0, "layer_first_kv_split": 1}
ADDRESSED = [
    layout
    for layout in PAGE_AXES
    if layout in inspect.getsource(MLATokenToKVPoolHost.get_page_buffer_meta)
]
MODELS = {
    "latents": {},
    "an indexer": {"index_head_dim": 128},
    "an indexer in some layers": {"index_head_dim": 128, "indexer_layer_ids": (0, 2)},
}


@pytest.fixture
def host_pool(monkeypatch):
    """A function that builds the host pool of a model, as a launch with that layout would."""
    unpinned = property(lambda _: False, lambda *_: None)
    monkeypatch.setattr(HostKVCache, "pin_memory", unpinned, raising=False)

    def build(layout, **model):
        flags = {"hicache_mem_layout": layout, "hicache_ratio": 2.0, "hicache_size": 0}
        one_rank = {"dcp_enabled": False, "attn_dcp_size": 1, "attn_dcp_rank": 0}
        with get_context().override_server_args(**flags), get_parallel().override(**one_rank):
            sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 16, "layer_num": LAYERS}
            model = {"index_head_dim": None, "enable_memory_saver": False, **sizes, **model}
            device = NPUMLATokenToKVPool(8 * PAGE, PAGE, torch.bfloat16, device="cpu", **model)
            wanted = inspect.signature(build_kv_host_pool).parameters
            older = {"use_mla": True, "server_args": get_context().server_args}
            older = {name: value for name, value in older.items() if name in wanted}
            return build_kv_host_pool(kv_pool=device, page_size=PAGE, **older)

    return build


def pages_of(host):
    """The bytes of each of the pool's buffers, with the pages first."""
    buffers = [each for name in BUFFERS if (each := getattr(host, name, None)) is not None]
    return [each.view(torch.uint8).movedim(PAGE_AXES[host.layout], 0) for each in buffers]


if ADDRESSED:

    @pytest.mark.parametrize("model", MODELS)
    @pytest.mark.parametrize("layout", ADDRESSED)
    def test_a_load_restores_every_buffer_and_touches_no_other_page(
        host_pool, store, layout, model
    ):
        saving, loading = (host_pool(layout, **MODELS[model]) for _ in range(2))
        assert len(pages_of(saving)) == (3 if MODELS[model] else 2)
        for buffer in pages_of(saving) + pages_of(loading):
            buffer.random_(256)
        expected = [buffer.clone() for buffer in pages_of(loading)]
        for buffer, saved in zip(expected, pages_of(saving), strict=True):
            buffer[[9, 2]] = saved[[4, 7]]

        partition, chunk = ChunkPartition(bytes(16), 0, 0, UNTAGGED), Chunk(bytes(32), 0, 2)
        with Store(StoreConfig([store], store_pipeline="Posix")) as opened:
            for move, host, slots in (opened.dump, saving, [4, 7]), (opened.load, loading, [9, 2]):
                task = move(partition, [chunk], pools.memory_in_chunks("kv", host, 2, ""), slots)
                assert task.wait() and set(task.outcomes()) == {Outcome.OK}
        assert all(map(torch.equal, pages_of(loading), expected))

else:

    def test_a_release_that_gives_no_addresses_is_refused(host_pool):
        with pytest.raises(UnsupportedError, match="--hicache-mem-layout page_first_kv_split"):
            pools.open_pool("kv", host_pool("page_first_kv_split"), 0)
