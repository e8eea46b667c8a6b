"""Seeded mixes of shared prefixes, preemption, aborts, resets and storage faults."""

import contextlib
import errno
import os
import random

import pytest

from tests.block_files import block_files, flip_a_byte
from tests.engines.support.indexed import INDEXED_KINDS
from tests.engines.support.oracle import prompt

KINDS = [
    *("dense", "gated delta", "window only", "mixed", "glm-5"),
    *(pytest.param(kind, marks=pytest.mark.full) for kind in INDEXED_KINDS if kind != "glm-5"),
    pytest.param("llama 4", marks=pytest.mark.full),
]


def disturb(engine, store, rng):
    match rng.randrange(7):
        case 0:
            engine.abort(rng.choice(list(engine.jobs.values())))
        case 1 if files := block_files(store):
            with contextlib.suppress(FileNotFoundError):  # The store may have removed the file.
                rng.choice([flip_a_byte, lambda path: path.unlink()])(rng.choice(files))
        case 2:
            rng.choice(engine.faults).inject(rng.choice(["read", "write", "stat"]), error=errno.EIO)
        case 3:
            rng.choice(engine.faults).inject(rng.choice(["read", "write", "stat"]), delay_ms=3)
        # In the middle of a step, vLLM has blocks that it has yet to free.
        case 4 if not engine.is_mid_step:
            assert engine.scheduler.reset_prefix_cache(True, reset_connector=rng.random() < 0.5)
        case _:
            engine.heal()


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULES", 12))))
@pytest.mark.parametrize("kind", KINDS)
def test_no_schedule_gives_wrong_kv_or_leaks_a_block(start, store, template, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    alignment, kv_config = template.block_size, template.scheduler_kv_config
    options = {
        "prefix_caching": seed % 2 == 0 or kv_config.has_mamba_layers,
        "use_layerwise": rng.random() < 0.5,
        "async_scheduling": seed % 4 < 2,
        "ranks": 1 + seed % 3 // 2,
        "chunk": rng.choice([2 * alignment + 8, 1024]),
        "store_pipeline": rng.choice(["Posix", "Cache|Posix", "Cache|Compress|Posix"]),
        "cache_buffer_capacity_gb": rng.choice([0.0002, 0.01]),
        "posix_capacity_gb": rng.choice([0, 0.002]),
        "blocks": rng.choice([18, 40]) * {"mixed": 2, "llama 4": 3}.get(kind, 1),
        "chunk_tokens": alignment * (3, 1, 4, 2, 16)[seed % 5],
    }
    documents = [prompt(8 * alignment, document) for document in range(3)]
    warm = start(**options)
    for document in documents[:2]:
        warm.answer(document)

    engine = start(**options)
    for _ in range(25):
        shared = rng.choice(documents)[
            : rng.choice([rng.randrange(1, 8 * alignment), 8 * alignment])
        ]
        engine.add(shared + prompt(rng.randrange(20), rng.random()), rng.randrange(1, 40))
        for _ in range(rng.randrange(6)):
            engine.step()
            if rng.random() < 0.3:
                disturb(engine, store, rng)
    engine.heal()
    engine.drain()

    # Whatever was saved along the way has to be right, too.
    restarted = start(ranks=options["ranks"], chunk_tokens=options["chunk_tokens"])
    again = [restarted.add(job.tokens) for job in engine.jobs.values()]
    restarted.drain()
    assert any(job.cached_tokens for job in again)
