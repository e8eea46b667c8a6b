"""What both stored formats hold. The last release has to be able to import this."""

import hashlib
import time
from pathlib import Path

from ucm_adapt.store import Memory, Store, StoreConfig, Use

ROOT = Path(__file__).with_name("root")
BLOCK_TOKENS, BLOCKS = 16, 3
TOKENS = list(range(100, 100 + BLOCKS * BLOCK_TOKENS))
GROUP, SHARD = 1, 2
PARTS = [1024, 1024]  # Two layers, each with one head of 32 channels in bfloat16.
FIELDS = {
    "engine": "an engine",
    "cache_namespace": "",
    "block_tokens": BLOCK_TOKENS,
    "dtype": "torch.bfloat16",
    "model_config": {"model_type": "llama", "use_cache": True},
    "ranks": [{"weights": "a fingerprint"}],
}
# The prompt is stored once for each of these salts, by the pipeline beside it.
PIPELINES = {None: "Posix", "tenant": "Compress|Posix"}


def kv():
    """The blocks' bytes. Each element's last byte is nearly constant, so that they compress."""
    elements = range(BLOCKS * sum(PARTS) // 2)
    return bytearray(b"".join(bytes([n * n % 251, 0x3F + n % 97 // 96]) for n in elements))


def teach_the_policy(root, partition, name_blocks):
    """Leaves a policy file under `root`, of a memory tier that has served a loop of prompts."""
    config = StoreConfig(
        (),
        store_pipeline="Cache",
        cache_buffer_capacity_gb=80 / 2**18,
        cache_policy_directory=str(root),
    )
    memory = Memory.from_buffer(bytearray(8), [8])
    prompts = [[hashlib.sha256(bytes([p, b])).digest() for b in range(4)] for p in range(30)]
    with Store(config) as store:
        for blocks in [name_blocks(hashes) for hashes in prompts] * 40:
            found, now = store.lookup(partition, blocks, prefix=True), time.time_ns()
            found.wait()
            hit = found.prefix()
            store.load(partition, blocks[:hit], memory, [0] * hit, use=Use(now)).wait()
            store.dump(partition, blocks[hit:], memory, [0] * (4 - hit), use=Use(now, hit)).wait()
