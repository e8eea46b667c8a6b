"""Reads our settings from HiCache's extra configuration, or from the file that upstream reads."""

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
# With these keys, SGLang builds us as a `dynamic` backend. `interface_v1` makes it pass us the
# places of pages in its host pool, and not copies of the pages.
DYNAMIC = {
    "backend_name": NAME,
    "module_path": "ucm_adapt.sglang",
    "class_name": "UnifiedCacheStore",
    "interface_v1": 1,
}

FLAG = "--hicache-storage-backend-extra-config"
# The default has no `Cache` stage, because HiCache's host pool is already a memory tier.
_DEFAULT_PIPELINE = "Posix"
# These settings have no effect under SGLang. Setting one earns a warning with the reason.
_UNUSED_SETTINGS = {
    "use_layerwise": "SGLang loads from its host pool layer by layer itself",
    "hybrid_linear_attention_layerwise": "SGLang loads from its host pool layer by layer itself",
    "persist_token_threshold": "--hicache-write-policy decides what SGLang saves",
    "handoff_timeout_ms": "SGLang has its own prefill and decode disaggregation",
    "load_policy": "--hicache-storage-prefetch-policy decides how long SGLang waits for a load",
}
_UNUSED_STORE_SETTINGS = dict.fromkeys(
    ("cuda_copy", "copy_timeout_ms"), "SGLang copies between its host pool and the device itself"
)
# Newer releases put --file-storage-path into every backend's extra configuration, under this key.
_FILE_BACKENDS_KEY = "file_storage_path"
# These keys of the extra configuration are SGLang's own, and it removes them before it builds a
# backend. Some releases do not know `prefetch_timeout_max`.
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
    """Returns our settings. SGLang has already removed its own keys from `extra_config`."""
    nodes = document.from_value(extra_config, FLAG).value
    return read_entries(nodes if isinstance(nodes, dict) else {}, FLAG)


def read_entries(entries: Mapping[str, document.Node], where: str) -> Settings:
    """Does what `read` does for a parsed document. `where` names the document in errors."""
    inline = {key: node for key, node in entries.items() if key not in DYNAMIC}
    path = os.environ.get(FILE_VARIABLE)
    warnings = environment_warnings()
    if (unused := inline.pop(_FILE_BACKENDS_KEY, None)) and unused.value:
        warnings.append("--file-storage-path has no effect: storage_backends names the directories")
    if inline:
        settings = read_node(document.Node(where, inline), pipeline=_DEFAULT_PIPELINE)
        if path:
            warnings.append(f"{FILE_VARIABLE} has no effect: {FLAG} has the settings")
    elif path:
        settings = read_file(path, pipeline=_DEFAULT_PIPELINE)
    else:
        raise ConfigError(
            f'ucm-adapt has no settings: add {FLAG} \'{{"storage_backends": "DIRECTORY"}}\', '
            f"or name a file in {FILE_VARIABLE}"
        )
    if settings.sparse:
        raise ConfigError("ucm_sparse_config is not supported: it is for vLLM alone; remove it")
    warnings += _unused_setting_warnings(settings)
    return dataclasses.replace(settings, warnings=(*settings.warnings, *warnings))


def _unused_setting_warnings(settings: Settings) -> list[str]:
    defaults = Settings(settings.store)
    # The default of this one asks for something too, which SGLang does not do.
    asked = settings.given & {"load_policy"}
    warnings = [
        f"{key} has no effect: {reason}"
        for key, reason in _UNUSED_SETTINGS.items()
        if key in asked or getattr(settings, key) != getattr(defaults, key)
    ]
    warnings += [
        f"{field.name} has no effect: {_UNUSED_STORE_SETTINGS[field.name]}"
        for field in dataclasses.fields(settings.store)
        if field.name in _UNUSED_STORE_SETTINGS
        and getattr(settings.store, field.name) != field.default
    ]
    return warnings
