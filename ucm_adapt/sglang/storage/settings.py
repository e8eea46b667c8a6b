"""Our settings, out of HiCache's extra configuration or the file that upstream reads."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ucm_adapt.config import Settings, document, environment_warnings, read_file
from ucm_adapt.config.resolve import read_node
from ucm_adapt.errors import ConfigError

NAME = "ucm"
UPSTREAM_MODULE = "ucm.integration.sglang.unifiedcache_store"
FILE_VARIABLE = "UNIFIEDCACHE_CONFIG_FILE"
# What SGLang needs to build us as a dynamic backend, and to pass us pointers and not copies.
DYNAMIC = {
    "backend_name": NAME,
    "module_path": "ucm_adapt.sglang",
    "class_name": "UnifiedCacheStore",
    "interface_v1": 1,
}

FLAG = "--hicache-storage-backend-extra-config"
# HiCache's host pool is already a memory tier.
_PIPELINE = "Posix"
_INERT = {
    "use_layerwise": "SGLang loads from its host pool layer by layer itself",
    "hybrid_linear_attention_layerwise": "SGLang loads from its host pool layer by layer itself",
    "persist_token_threshold": "--hicache-write-policy decides what SGLang saves",
    "handoff_timeout_ms": "SGLang has its own prefill and decode disaggregation",
}
_INERT_IN_STORE = dict.fromkeys(
    ("cuda_copy", "copy_timeout_ms"), "SGLang copies between its host pool and the device itself"
)
# Newer releases pass this flag on to every backend.
_FILE_BACKENDS_KEY = "file_storage_path"
# SGLang takes these out before it builds a backend. Some releases do not know the last one.
HICACHE_KEYS = (
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    *("hicache_storage_pass_prefix_keys", "tp_lcm_size", "prefetch_timeout_max"),
)


def is_ours(storage_backend: str | None, extra_config: Mapping[str, Any]) -> bool:
    """Whether a launch line names our backend, in any of its forms."""
    return storage_backend == NAME or (
        storage_backend == "dynamic"
        and extra_config.get("module_path") in (DYNAMIC["module_path"], UPSTREAM_MODULE)
    )


def read(extra_config: Mapping[str, Any]) -> Settings:
    """`extra_config` is what is left once SGLang has taken its own keys."""
    nodes = document.from_value(extra_config, FLAG).value
    return read_entries(nodes if isinstance(nodes, dict) else {}, FLAG)


def read_entries(entries: Mapping[str, document.Node], where: str) -> Settings:
    """As `read`, for a document that has been parsed, and that starts at `where`."""
    inline = {key: node for key, node in entries.items() if key not in DYNAMIC}
    path = os.environ.get(FILE_VARIABLE)
    warnings = environment_warnings()
    if (unused := inline.pop(_FILE_BACKENDS_KEY, None)) and unused.value:
        warnings.append("--file-storage-path has no effect: storage_backends names the directories")
    if inline:
        settings = read_node(document.Node(where, inline), pipeline=_PIPELINE)
        if path:
            warnings.append(f"{FILE_VARIABLE} has no effect: {FLAG} has the settings")
    elif path:
        settings = read_file(path, pipeline=_PIPELINE)
    else:
        raise ConfigError(
            f'ucm-adapt has no settings: add {FLAG} \'{{"storage_backends": "DIRECTORY"}}\', '
            f"or name a file in {FILE_VARIABLE}"
        )
    if settings.sparse:
        raise ConfigError("ucm_sparse_config is not supported: it is for vLLM alone; remove it")
    defaults = Settings(settings.store)
    warnings += [
        f"{key} has no effect: {reason}"
        for key, reason in _INERT.items()
        if getattr(settings, key) != getattr(defaults, key)
    ]
    warnings += [
        f"{field.name} has no effect: {_INERT_IN_STORE[field.name]}"
        for field in dataclasses.fields(settings.store)
        if field.name in _INERT_IN_STORE and getattr(settings.store, field.name) != field.default
    ]
    return dataclasses.replace(settings, warnings=(*settings.warnings, *warnings))
