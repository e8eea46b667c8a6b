"""Writes the error for an unknown key, with a suggestion of what the user may have meant."""

from __future__ import annotations

import difflib

from ucm_adapt.config import other_products, schema
from ucm_adapt.config.document import shorten

# Each section, by the words with which a message locates it.
_SECTIONS = {
    "at the top level": schema.TOP,
    f"in the entry of {schema.CONNECTORS}": schema.CONNECTOR,
    "in ucm_connector_config": schema.STORE,
    "in store_health": schema.HEALTH,
}
_VLLM_FIELDS = ("kv_connector", "kv_role", "kv_connector_module_path")
# The cutoff for `difflib`. With a lower one, names that only share a word would pass for typos.
_MIN_SIMILARITY = 0.75
# An example of a pipeline that has each stage.
_PIPELINE_WITH = {"Cache": "Cache|Posix", "Posix": "Cache|Posix", "Mooncake": "Mooncake|Posix"}


def unknown_key_message(key: str, location: str, section: schema.Section, pipeline: str) -> str:
    """The message for an unknown key in `section`. It never suggests an unsupported key."""
    suggestion = _suggestion(shorten(key), section, pipeline)
    message = f'unknown key "{shorten(key)}" {location}'
    return f"{message}; {suggestion}" if suggestion else message


def _suggestion(key: str, section: schema.Section, pipeline: str) -> str:
    for location, other in _SECTIONS.items():
        if isinstance(rule := other.get(key), schema.Unsupported):
            return f"remove it, since {rule.reason}"
        if rule is not None:
            return f"it belongs {location}"
    if key in _VLLM_FIELDS:
        return "it belongs in --kv-transfer-config, beside kv_connector_extra_config"

    known = {
        name.lower(): name for name in (*section, schema.CONNECTORS, schema.FILE) if name != key
    }
    close = difflib.get_close_matches(
        key.lower(), [*known, *other_products.KEYS], 1, _MIN_SIMILARITY
    )
    if theirs := other_products.find(key):
        hint = _pipeline_hint(theirs.ours, pipeline)
        return f"it is a key of {theirs.product}: {theirs.advice}{hint}"
    if close and (theirs := other_products.find(close[0])):
        hint = _pipeline_hint(theirs.ours, pipeline)
        return f"it looks like a key of {theirs.product}: {theirs.advice}{hint}"
    if not close:
        return ""
    name = known[close[0]]
    if isinstance(section.get(name), schema.Unsupported):
        return ""
    return f'did you mean "{name}"{_pipeline_hint(name, pipeline)}?'


def _pipeline_hint(key: str | None, pipeline: str) -> str:
    """The words to add to a suggestion of `key`, if the pipeline lacks the stage that it needs."""
    if key is None or schema.applies(key, pipeline):
        return ""
    stage = schema.STAGE_OF[key].split()[0]
    return f', with a store_pipeline such as "{_PIPELINE_WITH[stage]}"'
