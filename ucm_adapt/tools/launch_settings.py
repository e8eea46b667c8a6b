"""Finds our settings within an engine's launch options, for `ucm-adapt config` and `doctor`.

A user can pass what they already give to the server, without first cutting our settings out of it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator

from ucm_adapt import inputs
from ucm_adapt.config import Settings, document, schema
from ucm_adapt.config.document import Node, shorten
from ucm_adapt.config.resolve import read_node
from ucm_adapt.errors import ConfigError
from ucm_adapt.sglang.storage import settings as sglang

_VLLM_FLAG = "kv-transfer-config"
_OFFLOADING_FLAG = "kv-offloading-size"
_SGLANG_FLAG = sglang.FLAG.removeprefix("--")
_EXTRA = "kv_connector_extra_config"
_OUR_CONNECTORS = ("UCMConnector", "UCMConnectorV1")
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
# The fields of vLLM's `KVTransferConfig`. Only their names are checked here: their values are left
# to vLLM, and some releases lack some of the fields.
_VLLM_FIELDS = (
    *("kv_connector", "kv_connector_module_path", _EXTRA, "kv_role", "kv_load_failure_policy"),
    *("engine_id", "kv_buffer_device", "kv_buffer_size", "kv_rank", "kv_parallel_size", "kv_ip"),
    *("kv_port", "enable_permute_local_kv", "enable_kv_checksum"),
)


def is_inline(source: str) -> bool:
    """Returns whether `source` is JSON text rather than the path of a file."""
    return source.lstrip().startswith("{") and not os.path.exists(source)


def label(source: str) -> str:
    """Returns the name by which a message refers to `source`."""
    return "stdin" if source == "-" else "CONFIG" if is_inline(source) else shorten(source)


def read(source: str, engine: str = "vllm") -> Settings:
    """Reads our settings from `source`, and raises `ConfigError` if a server would refuse them.

    `source` is a file, `@FILE` as SGLang takes it, `-` for standard input, or inline JSON. It holds
    our settings alone, a whole `--kv-transfer-config`, SGLang's extra configuration, or either
    engine's `--config` file. If its keys show which engine it is for, it is read as that engine
    would read it. Otherwise `engine` decides.
    """
    root = _parse(source)
    if _is_at_file(source):
        return _for_sglang(root)
    for key, node in _entries(root).items():
        if key.replace("_", "-") == _VLLM_FLAG:
            settings = _for_vllm(_flag_value(node))
            _require_no_offloading(root)
            return settings
        if key.replace("_", "-") == _SGLANG_FLAG:
            return _for_sglang(_flag_value(node))
    names = _entries(root).keys()
    if "kv_connector" in names or "kv_role" in names:
        return _for_vllm(root)
    if engine == "sglang" or names & {*sglang.DYNAMIC, *sglang.HICACHE_KEYS}:
        return _for_sglang(root)
    return read_node(root)


def _is_at_file(source: str) -> bool:
    return source.startswith("@") and not os.path.exists(source)


def _parse(source: str) -> Node:
    if source == "-":
        return document.from_bytes(_standard_input(), label(source))
    if is_inline(source):
        return document.from_bytes(os.fsencode(source), label(source))
    path = source[1:] if _is_at_file(source) else source
    if not (_is_at_file(source) and path.lower().endswith(".toml")):
        return document.from_file(path)
    try:
        return document.from_value(inputs.read_toml(path), path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: cannot read it as TOML: {shorten(str(error))}") from None


def _standard_input() -> bytes:
    try:
        return inputs.read_settings(inputs.STANDARD_INPUT)
    except OSError as error:
        raise ConfigError(f"stdin: cannot read it: {error.strerror}") from None


def _entries(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise node.error(f'the configuration needs "key: value" entries, not {node.describe()}')
    return node.value


def _flag_value(node: Node) -> Node:
    """Parses a flag's value in an engine's `--config` file.

    The value is either a mapping, or the text that would follow the flag on a command line.
    """
    if not isinstance(node.value, str):
        return node
    if node.value.startswith("@"):
        return _parse(node.value)
    return document.from_bytes(node.value.encode(errors="surrogatepass"), node.where)


def _require_no_offloading(flags: Node) -> None:
    """Refuses `--kv-offloading-size`, with which vLLM replaces the configured connector."""
    for key, node in _entries(flags).items():
        # vLLM reads these three values as "not set". A size of 0 counts as set.
        if key.replace("_", "-") == _OFFLOADING_FLAG and node.value not in (None, "None", ""):
            raise node.error(
                f"{key} makes vLLM build its own connector in place of UCMConnector, so nothing "
                "would be stored: remove it, or list both connectors in a MultiConnector"
            )


def _for_sglang(root: Node) -> Settings:
    entries = {k: node for k, node in _entries(root).items() if k not in sglang.HICACHE_KEYS}
    module = entries.get("module_path")
    if module and not sglang.is_ours("dynamic", {"module_path": module.value}):
        ours = sglang.DYNAMIC["module_path"]
        raise module.error(f'module_path is {module.describe()}, and ours is "{ours}"')
    return sglang.read_entries(entries, root.where)


def _for_vllm(root: Node) -> Settings:
    entries = _entries(root)
    if "kv_connector" not in entries:
        raise root.error('kv_connector is missing; add "kv_connector": "UCMConnector"')
    found = list(_our_connectors(root))
    if not found:
        name = entries["kv_connector"]
        raise name.error(
            f'kv_connector is {name.describe()}; ours is "UCMConnector", alone or among the '
            '"connectors" of a MultiConnector'
        )
    if len(found) > 1:
        raise found[1].error("this is a second UCMConnector; check one at a time")
    (ours,) = found
    warnings = _field_warnings(root) + (_field_warnings(ours) if ours is not root else [])
    settings = read_node(_entries(ours).get(_EXTRA, Node(ours.where, {})))
    if settings.sparse and ours is not root:
        raise ours.error("ucm_sparse_config is not supported under a MultiConnector")
    return dataclasses.replace(settings, warnings=(*warnings, *settings.warnings))


def _our_connectors(connector: Node) -> Iterator[Node]:
    """Yields each `UCMConnector` in a connector's configuration, also within a `MultiConnector`."""
    entries = _entries(connector)
    name = entries["kv_connector"].value if "kv_connector" in entries else None
    if name in _OUR_CONNECTORS:
        yield connector
    elif name == "MultiConnector":
        children = _entries(entries[_EXTRA]).get("connectors") if _EXTRA in entries else None
        if children is None or not isinstance(children.value, list):
            raise connector.error(f'a MultiConnector needs a list of "connectors" in {_EXTRA}')
        for child in children.value:
            yield from _our_connectors(child)


def _field_warnings(connector: Node) -> list[str]:
    """Returns warnings about doubtful fields, and raises for those that every vLLM would refuse."""
    entries, warnings = _entries(connector), []
    for key, node in entries.items():
        if key in (schema.FILE, schema.CONNECTORS, *schema.TOP, *schema.STORE):
            raise node.error(f"{key} belongs in {_EXTRA}")
        if key not in _VLLM_FIELDS:
            warnings.append(f'{node.where}: "{shorten(key)}" is no field of --{_VLLM_FLAG} we know')
    if (role := entries.get("kv_role")) is None:
        warnings.append(f'{connector.where}: kv_role is missing; vLLM needs one, such as "kv_both"')
    elif role.value not in _ROLES:
        raise role.error(f"kv_role must be one of {', '.join(_ROLES)}, not {role.describe()}")
    return warnings
