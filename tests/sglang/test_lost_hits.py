"""Hits that a server would lose without a word: to a harmless flag, or to a head that has gone."""

import importlib
import json

import pytest

from tests.block_files import block_files
from tests.cpu_engines.models import prompt
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.sglang.launching import serve
from tests.waiting import until

pytestmark = pytest.mark.full

SYSTEM = prompt(3 * BLOCK, 100)


def prune(store):
    for path in block_files(store):
        path.unlink()


@pytest.mark.parametrize(("pipeline", "ranks"), [("Posix", 2), ("Cache|Posix", 1)])
def test_a_pruned_head_is_saved_again_and_another_length_hits_it(model, store, pipeline, ranks):
    documents = [SYSTEM + prompt(BLOCK + 20, seed) for seed in range(3)]
    with serve(model, store, ranks=ranks, store_pipeline=pipeline) as first:
        save(first, model, store, [*SYSTEM, 1], 3 * ranks)
        first.await_saved(3 * ranks)
        prune(store)
        for document in documents:
            hit(first, model, document)
        first.flush()
        assert len(block_files(store)) == (3 + 3) * ranks
        assert first.transferred("save")[0] == (3 + 3 + 3) * ranks, "a stored head is not copied"

    with serve(model, store, "--context-length", 768, ranks=ranks) as second:
        assert hit(second, model, documents[1]) == 4 * BLOCK
    (manifest,) = store.glob("*/*/manifest.json")
    assert json.loads(manifest.read_text())["fields"]["model_config"]["context_len"] == 1024


def test_a_pruned_head_is_saved_again_with_its_state(model_of, store):
    model, system = model_of("short convolution"), three_blocks(0)
    with serve(model, store, hybrid=True) as server:
        server.ask(system, 1)
        server.await_saved(len(system) + 1)
        prune(store)
        server.ask([*system, 7, 8], 1)
        server.flush()
        until(lambda: len(block_files(store)) > len(system))
        hit(server, model, three_blocks(1), kv_transfer_params={"ucm_save": False})
        assert hit(server, model, [*system, 9, 9]) == len(system)


@pytest.mark.parametrize(
    ("module", "name", "is_harmless"),
    [("qwen3", "Qwen3ForCausalLM", True), ("grok", "Grok1ForCausalLM", False)],
)
def test_the_length_is_harmless_unless_the_model_reads_it(module, name, is_harmless):
    import torch

    from ucm_adapt.sglang.twins import essence_for

    kind = getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
    model = kind.__new__(kind)  # its layers would need a process group
    torch.nn.Module.__init__(model)
    short, long = (essence_for(model)({"model_config": {"context_len": n}}) for n in (1, 2))
    assert (short == long) == is_harmless
