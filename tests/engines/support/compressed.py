"""Says which of the models with compressed KV the installed release can run."""

import importlib.util

from vllm.config import CacheConfig

COMPRESSED_KINDS = ["deepseek v4"]
if importlib.util.find_spec("vllm.models.deepseek_v41"):
    COMPRESSED_KINDS.append("deepseek v4.1")
# The first release of V4.1 caches its window, as V4 does.
REPLAYING_KINDS = ["deepseek v4.1"] if hasattr(CacheConfig, "swa_bounded_replay") else []
