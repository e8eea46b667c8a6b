"""The block store, independent of any engine. docs/store.md is its manual."""

from ucm_adapt.store._native import Faults
from ucm_adapt.store.device import Device
from ucm_adapt.store.memory import Fragment, Memory
from ucm_adapt.store.options import HealthConfig, StoreConfig
from ucm_adapt.store.stats import StageStats
from ucm_adapt.store.store import Health, Partition, State, Store, Use
from ucm_adapt.store.task import Outcome, Task

__all__ = [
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
