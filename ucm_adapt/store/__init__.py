"""The block store, which needs no engine. docs/store.md is its manual.

The work is done in C++, in store/ at the top of the repository, and `_native` is its binding. The
modules of this package fall into three groups:

- The API: `store`, `address`, `task`, `memory`, `layout`, `device`, `options`, `stats` and
  `placement`.
- What opening a store needs: `host_memory`, `policy_state`, `collector_log` and `mooncake`.
- The files beside the blocks: `names`, `mounts`, `markers`, `manifests` and `field_labels`, over
  `storage_calls` and `atomic_files`.
"""

from ucm_adapt.store._native import Faults
from ucm_adapt.store.address import Chunk, ChunkPartition, Partition
from ucm_adapt.store.device import Device
from ucm_adapt.store.memory import Fragment, Memory
from ucm_adapt.store.options import HealthConfig, StoreConfig
from ucm_adapt.store.stats import CollectorStats, StageStats
from ucm_adapt.store.store import Health, State, Store, Use
from ucm_adapt.store.task import Outcome, Task

__all__ = [
    "Chunk",
    "ChunkPartition",
    "CollectorStats",
    "Device",
    "Faults",
    "Fragment",
    "Health",
    "HealthConfig",
    "Memory",
    "Outcome",
    "Partition",
    "StageStats",
    "State",
    "Store",
    "StoreConfig",
    "Task",
    "Use",
]
