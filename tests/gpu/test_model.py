"""A model's KV goes from paged tensors to the store's files and back, and gives equal logits."""

import random

import pytest
import torch

from tests.block_files import block_files, forge_zeroed_kv
from tests.gpu.paged_model import BLOCK, LAYOUTS, VOCABULARY, PagedRequest, random_model
from ucm_adapt.devices import current_stream, open_device
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import Budget, SparseConfig
from ucm_adapt.sparse.selector import Selector
from ucm_adapt.store import Partition, Store, StoreConfig

STORED = 24  # The number of blocks in the prefix that is stored.
TOKENS = random.Random(0).choices(range(VOCABULARY), k=STORED * BLOCK + 5 + BLOCK)
PREFIX, REST, DECODED = TOKENS[: STORED * BLOCK], TOKENS[STORED * BLOCK : -BLOCK], TOKENS[-BLOCK:]
HASHES = [bytes([block]) * 32 for block in range(STORED)]


@pytest.fixture
def dtype():
    return torch.bfloat16


@pytest.fixture
def model(accelerator, dtype):
    return random_model(accelerator, dtype)


@pytest.fixture
def config(store, path):
    return StoreConfig([store], cuda_copy=path, cache_buffer_capacity_gb=0.02, io_buffer_mb=8)


def transfer(move, request, config):
    """Dump or load the request's prefix through a new store, as after a restart.

    Nothing here synchronises the device, so a dump relies on its fence to wait for the compute.
    """
    memory = request.memory(open_device(request.tensors, config))
    with Store(config) as store:
        store.prepare(memory)
        if move is Store.dump:
            request.run(PREFIX)
        slots, stream = request.block_ids[:STORED], current_stream(request.tensors[0].device)
        task = move(store, Partition(bytes(16)), HASHES, memory, slots, stream=stream)
        assert task.wait() and task.prefix() == STORED, task.error()
    request.length = len(PREFIX)
    return request


def finish(request, sparse_method=None):
    """Prefill the rest of the prompt and then decode. Returns all the logits."""
    if sparse_method:
        request.selector = Selector(
            method.load(SparseConfig(sparse_method)), Budget(), request.keys
        )
        request.selector.begin_request("request")
    return torch.cat([request.run(REST), *(request.run([token]) for token in DECODED)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loaded_kv_gives_equal_logits(model, config, layout):
    computed = transfer(Store.dump, PagedRequest(model, layout), config)
    loaded = transfer(Store.load, PagedRequest(model, layout), config)
    assert finish(loaded).equal(finish(computed))


@pytest.mark.parametrize("name", ["ESA", "GSAOnDevice", "KVStarMultiStep"])
def test_a_sparse_method_chooses_the_same_blocks_from_loaded_kv(model, config, name):
    computed = transfer(Store.dump, PagedRequest(model, "LBNHC"), config)
    loaded, dense = (transfer(Store.load, PagedRequest(model, "LBNHC"), config) for _ in range(2))
    logits = finish(loaded, name)
    assert logits.equal(finish(computed, name))
    assert not logits.equal(finish(dense))


@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_logits_match_transformers_until_a_stored_block_is_zeroed(model, config, store):
    expected = model(torch.tensor([TOKENS], device=model.device)).logits[0, len(PREFIX) :]

    def is_right():
        logits = finish(transfer(Store.load, PagedRequest(model, "LBHNC"), config))
        return logits.allclose(expected, atol=1e-3)

    transfer(Store.dump, PagedRequest(model, "LBHNC"), config)
    assert is_right()
    forge_zeroed_kv(block_files(store)[0])
    assert not is_right()
