"""A prefix that the store has lost is saved again with the pages that follow it."""

import pytest

from tests.block_files import block_files
from tests.cpu_engines.models import prompt
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.sglang.launching import serve

pytestmark = pytest.mark.full

SYSTEM = prompt(3 * BLOCK, 100)


def prune(store):
    for path in block_files(store):
        path.unlink()


def test_every_rank_saves_a_pruned_prefix_again(model, store):
    documents = [SYSTEM + prompt(BLOCK + 20, seed) for seed in range(3)]
    with serve(model, store, ranks=2) as server:
        save(server, model, store, [*SYSTEM, 1], 2 * 3)
        server.await_saved(2 * 3)
        prune(store)
        for document in documents:
            hit(server, model, document)
        server.flush()
        assert len(block_files(store)) == 2 * (3 + 3)
        assert server.transferred("save")[0] == 2 * (3 + 3 + 3), "a stored prefix is not copied"
        assert hit(server, model, documents[1]) == 4 * BLOCK


def test_a_prefix_is_saved_again_with_its_state_though_the_memory_tier_has_both(model_of, store):
    model, system = model_of("short convolution"), three_blocks(0)
    with serve(model, store, hybrid=True, store_pipeline="Cache|Posix") as server:
        server.ask(system, 1)
        server.await_saved(len(system) + 1)
        prefix = {path: path.read_bytes() for path in block_files(store)}
        prune(store)
        server.ask([*system, 7, 8], 1)
        server.flush()
        assert {path: path.read_bytes() for path in prefix} == prefix
        files = block_files(store)
        hit(server, model, [*system, 9, 9], kv_transfer_params={"ucm_save": False})
        server.flush()
        assert block_files(store) == files
