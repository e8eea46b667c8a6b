"""With an extensible KV cache, vLLM builds the connector last, on the final views of the KV.

These tests follow that order of a GPU's start.
"""

import contextlib
from unittest import mock

import pytest
from vllm.config import CacheConfig
from vllm.distributed.kv_transfer import has_kv_transfer_group
from vllm.v1.worker.gpu_worker import Worker

from tests.cpu_engines.models import prompt
from tests.engines.support.llm import running_llm

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not hasattr(CacheConfig, "enable_extensible_kv_cache"), reason="this release has none"
    ),
    pytest.mark.usefixtures("patched"),
]
# Warm-up runs steps of the largest size, in Triton's interpreter.
SMALL_STEPS = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 128}


@contextlib.contextmanager
def extensible(model, store, **options):
    from vllm_on_cpu.extensible import standing_in

    execute, with_connector = Worker.execute_model, []

    def note(*args, **kwargs):
        with_connector.append(has_kv_transfer_group())
        return execute(*args, **kwargs)

    with (
        standing_in() as flags,
        mock.patch.object(Worker, "execute_model", note),
        running_llm(model, store, **flags | SMALL_STEPS | options) as engine,
    ):
        assert with_connector and not any(with_connector), "warm-up came before the connector"
        cache = engine.core.model_executor.driver_worker.model_runner.extensible_kv_cache
        blocks = engine.core.scheduler.kv_cache_config.num_blocks
        assert blocks == cache.num_committed_blocks < cache.capacity_blocks
        yield engine


def use_the_last_blocks_first(engine):
    """Reverses the free list, because the last blocks lie at the edge of the committed memory."""
    queue = engine.core.scheduler.kv_cache_manager.block_pool.free_block_queue
    queue.append_n(queue.popleft_n(queue.num_free_blocks)[::-1])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dense", {}),
        ("dense", {"use_layerwise": True}),
        ("gated delta", {}),
        ("sliding window", {}),
        ("mla", {}),
    ],
)
def test_a_restart_hits_with_equal_answers(model_of, store, kind, settings):
    model = model_of(kind)
    with extensible(model, store, settings=settings) as cold:
        tokens = prompt(2 * cold.alignment + 5)
        assert cold.correct_hits(tokens) == 0
    with extensible(model, store, settings=settings) as restarted:
        use_the_last_blocks_first(restarted)
        assert restarted.correct_hits(tokens) == 2


def test_blocks_are_shared_with_a_server_whose_cache_is_not_extensible(model, store):
    with extensible(model, store) as first:
        tokens = prompt(2 * first.alignment + 5)
        first.ask(tokens)
    with running_llm(model, store) as second:
        assert second.correct_hits(tokens) == 2
