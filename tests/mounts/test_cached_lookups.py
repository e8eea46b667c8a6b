"""Two hosts mount one directory, and each caches "not found", as NFS clients do."""

import pytest

from tests.block_files import files_of
from tests.engines.support.handoff import FOR_EVER, is_kept_waiting, prefill_unwritten
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from tests.mounts.fuse_mount import Mount

PROMPT = prompt(6 * BLOCK + 5)


@pytest.fixture
def views(store, tmp_path):
    with Mount(store, tmp_path / "a", 3600) as a, Mount(store, tmp_path / "b", 3600) as b:
        yield a.point, b.point


@pytest.mark.parametrize("unknown", ["file", "directory"])
def test_a_consumer_finds_blocks_that_its_mount_has_cached_as_missing(start, store, views, unknown):
    producer = start(kv_transfer=ucm(views[0]) | {"kv_role": "kv_producer"})
    config = ucm(views[1], handoff_timeout_ms=FOR_EVER) | {"kv_role": "kv_consumer"}
    consumer = start(kv_transfer=config)
    for path in files_of(store, PROMPT, BLOCK):
        if unknown == "file":
            path.parent.mkdir(exist_ok=True)
        assert not (views[1] / path.relative_to(store)).exists()

    producer.answer(PROMPT[: 2 * BLOCK])
    assert consumer.answer(PROMPT).cached_tokens == 0, "a plain lookup believes the cached answer"

    job = consumer.add(PROMPT, 3, params=prefill_unwritten(producer, PROMPT))
    assert is_kept_waiting(consumer, job)
    producer.heal()
    producer.drain()
    consumer.drain()
    assert job.cached_tokens == 6 * BLOCK
