"""Turns a parsed configuration into `Settings`. Every key is honoured, warned about or refused.

The store's keys can lie in three places:

- At the top level, beside the other keys. This is the short form.
- In `ucm_connector_config`, in the one entry of the list `ucm_connectors`, as upstream has them.
- In `ucm_connector_config` under `kv_connector_extra_config`, as upstream has them for SGLang.
  The default pipeline is then `Posix`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ucm_adapt.config import document, paths, schema, sparse, suggestions
from ucm_adapt.config.document import Node, shorten
from ucm_adapt.config.settings import Settings
from ucm_adapt.config.values import is_path
from ucm_adapt.errors import ConfigError
from ucm_adapt.store.options import HealthConfig, StoreConfig

FILE_KEY = schema.FILE
_CONNECTORS = schema.CONNECTORS
# In upstream's configuration for SGLang, this key holds what an entry of `ucm_connectors` would.
_WRAPPER = "kv_connector_extra_config"
_MAX_UNKNOWN_KEYS = 10  # An error lists this many, and counts the rest.


def read_file(path: str | os.PathLike[str], *, pipeline: str | None = None) -> Settings:
    """Read a YAML or JSON file. `pipeline` replaces the default of `store_pipeline`."""
    return _Resolver(pipeline).settings(document.from_file(path))


def read_mapping(
    mapping: Mapping[str, Any], name: str = _WRAPPER, *, pipeline: str | None = None
) -> Settings:
    """Read inline settings, or the file that their `UCM_CONFIG_FILE` names. Errors cite `name`."""
    root = document.from_value(mapping, name)
    return read_node(Node(name, _entries(root, name)), pipeline=pipeline)


def read_node(root: Node, *, pipeline: str | None = None) -> Settings:
    """Do what `read_mapping` does, for a tree that has already been built."""
    entries = _entries(root, "the configuration")
    resolver = _Resolver(pipeline)
    if path := entries.pop(FILE_KEY, None):
        if not isinstance(path.value, str) or not is_path(path.value):
            raise path.error(f"expected the path of a YAML file, not {path.describe()}")
        root = document.from_file(path.value)
        for key, node in entries.items():
            resolver.warn(node, key, f"the settings come from {shorten(path.value)} alone")
    return resolver.settings(root)


class _Resolver:
    """Reads one configuration, and collects the warnings about it."""

    def __init__(self, pipeline: str | None) -> None:
        self._pipeline = pipeline or StoreConfig.store_pipeline
        self._warnings: list[str] = []

    def warn(self, node: Node, key: str, reason: str) -> None:
        self._warnings.append(f"{node.where}: {shorten(key)} has no effect: {reason}")

    def settings(self, root: Node) -> Settings:
        top = _entries(root, "the configuration")
        if wrapper := top.pop(_WRAPPER, None):
            self._pipeline = "Posix"
            inner = _entries(wrapper, _WRAPPER)
            # A top-level key may stand inside the wrapper as well as beside it.
            top |= {key: inner.pop(key) for key in schema.TOP if key in inner and key not in top}
            top_values = self._read_section(top, schema.TOP, f"beside {_WRAPPER}")
            store = self._read_connector_entry(Node(wrapper.where, inner), _WRAPPER)
        elif connectors := top.pop(_CONNECTORS, None):
            top_values = self._read_section(top, schema.TOP, "at the top level")
            store = self._read_connectors(connectors)
        else:
            # The short form has the store's keys beside the top-level ones.
            all_values = self._read_section(top, schema.TOP | schema.STORE, "at the top level")
            top_values = {key: all_values.pop(key) for key in schema.TOP if key in all_values}
            store = self._store_config(all_values, root)
        if top_values.pop(sparse.KEY, None):
            top_values["sparse"] = sparse.read(top[sparse.KEY], self._read_section, self.warn)
        given = frozenset(top_values)
        return Settings(store, **top_values, warnings=tuple(self._warnings), given=given)

    def _read_connectors(self, connectors: Node) -> StoreConfig:
        if not isinstance(connectors.value, list) or len(connectors.value) != 1:
            found = connectors.describe()
            if isinstance(connectors.value, list):
                found = f"{len(connectors.value)} entries"
            raise connectors.error(f'{_CONNECTORS} needs a list ("- ") of one entry, not {found}')
        (entry,) = connectors.value
        return self._read_connector_entry(entry, f"the entry of {_CONNECTORS}")

    def _read_connector_entry(self, entry: Node, name: str) -> StoreConfig:
        entries = _entries(entry, name)
        values = self._read_section(entries, schema.CONNECTOR, f"in {name}")
        for key in ("ucm_connector_name", "ucm_connector_config"):
            if key not in values:
                raise entry.error(f"{name} needs {key}")
        return self._store_config(values["ucm_connector_config"], entries["ucm_connector_config"])

    def _store_config(self, values: dict[str, Any], section: Node) -> StoreConfig:
        """Check the store's parsed `values` against each other. `section` gives their lines."""
        nodes = _entries(section, "the store")
        pipeline = values.setdefault("store_pipeline", self._pipeline)
        for key in [key for key in values if not schema.applies(key, pipeline)]:
            self.warn(
                nodes[key], key, f"the pipeline {pipeline} has no {schema.STAGE_OF[key]} stage"
            )
            del values[key]
        if "cache_policy_directory" in values and values.get("cache_policy") == "lru":
            self.warn(
                nodes["cache_policy_directory"], "cache_policy_directory", "lru learns nothing"
            )
        if "Mooncake" in pipeline:
            self._check_mooncake(values, section)
        if "Posix" in pipeline and "storage_backends" not in values:
            raise section.error(
                "storage_backends is missing; name the directory to keep the cache in"
            )
        health = HealthConfig(**values.pop("store_health", {}))
        if health.failure_threshold > health.health_window_size:
            raise nodes["store_health"].error(
                "failure_threshold is above health_window_size, so it could never be reached"
            )
        if "Posix" not in pipeline:
            return StoreConfig((), **values, store_health=health)
        return StoreConfig(**values, store_health=health, origin=nodes["storage_backends"].where)

    def _check_mooncake(self, values: dict[str, Any], section: Node) -> None:
        nodes = _entries(section, "the store")
        if "master_server_address" not in values:
            raise section.error(
                "master_server_address is missing; give the HOST:PORT of mooncake_master"
            )
        if port := re.search(r":\d+$", values.get("local_hostname", "")):
            values["local_hostname"] = port.string[: port.start()]
            self.warn(nodes["local_hostname"], "local_hostname's port", "each process picks one")
        if values.get("max_age_hours"):
            reason = "it keeps a block until it needs the room"
            self.warn(nodes["max_age_hours"], "max_age_hours in the Mooncake stage", reason)
        if values.get("device_name") and values.get("protocol") != "rdma":
            self.warn(nodes["device_name"], "device_name", "the protocol is not rdma")

    def _read_section(
        self, entries: dict[str, Node], section: schema.Section, location: str
    ) -> Any:
        """Parse the entries by the section's rules, and return the honoured keys' values."""
        self._require_known(entries, section, location)
        values = {}
        for key, node in entries.items():
            rule = section[key]
            if isinstance(rule, dict):
                values[key] = self._read_section(_entries(node, key), rule, f"in {key}")
            elif isinstance(rule, schema.Honoured):
                if node.value or not rule.may_be_empty:
                    values[key] = _parse(key, node, rule)
            else:
                self._check_unsupported(key, node, rule)
        return values

    def _check_unsupported(self, key: str, node: Node, rule: schema.Unsupported) -> None:
        if node.value is None or _parse(key, node, rule) in (rule.harmless_value, None):
            return
        if rule.refused:
            raise node.error(f"{key} is not supported: {rule.reason}; remove it")
        self.warn(node, key, rule.reason)

    def _require_known(
        self, entries: dict[str, Node], section: schema.Section, location: str
    ) -> None:
        """Report all unknown keys in one error, since another product's file has many."""
        # Suggestions depend on the pipeline, which has not been parsed yet.
        named = entries["store_pipeline"].value if "store_pipeline" in entries else None
        pipeline = named.title() if isinstance(named, str) else self._pipeline
        unknown = [key for key in entries if key not in section]
        lines = []
        for key in unknown[:_MAX_UNKNOWN_KEYS]:
            message = suggestions.unknown_key_message(key, location, section, pipeline)
            lines.append(str(entries[key].error(message)))
        if more := len(unknown) - len(lines):
            lines.append(f"and {more} more")
        if lines:
            raise ConfigError("\n".join(lines))


def _entries(node: Node, name: str) -> dict[str, Node]:
    """A copy of a mapping's entries. If the node is not a mapping, the error calls it `name`."""
    if not isinstance(node.value, dict):
        raise node.error(f'{name} needs "key: value" entries, not {node.describe()}')
    return dict(node.value)


def _parse(key: str, node: Node, rule: schema.Honoured | schema.Unsupported) -> object:
    try:
        return rule.parse(node)
    except paths.NotADirectoryNameError as error:
        raise node.error(f"{key} {error}") from None
    except ValueError as expected:
        raise node.error(f"{key} must be {expected}, not {node.describe()}") from None
