"""What to say about a key that does not belong where it is."""

from __future__ import annotations

import difflib

from ucm_adapt.config import other_products, schema
from ucm_adapt.config.document import shorten

_PLACES = {
    "at the top level": schema.TOP,
    f"in the entry of {schema.CONNECTORS}": schema.CONNECTOR,
    "in ucm_connector_config": schema.STORE,
    "in store_health": schema.HEALTH,
}
_VLLM_FIELDS = ("kv_connector", "kv_role", "kv_connector_module_path")
# Below this, names that merely share a word pass for slips of the keyboard.
_LIKENESS = 0.75
_PIPELINE_WITH = {"Cache": "Cache|Posix", "Posix": "Cache|Posix", "Mooncake": "Mooncake|Posix"}


def about_unknown(key: str, place: str, section: schema.Section, pipeline: str) -> str:
    """It never leads to a key that would have no effect."""
    advice = _advice(shorten(key), section, pipeline)
    return f'unknown key "{shorten(key)}" {place}{"; " if advice else ""}{advice}'


def _advice(key: str, section: schema.Section, pipeline: str) -> str:
    for place, other in _PLACES.items():
        if isinstance(rule := other.get(key), schema.Unsupported):
            return f"remove it, since {rule.reason}"
        if rule is not None:
            return f"it belongs {place}"
    if key in _VLLM_FIELDS:
        return "it belongs in --kv-transfer-config, beside kv_connector_extra_config"

    known = {
        name.lower(): name for name in (*section, schema.CONNECTORS, schema.FILE) if name != key
    }
    close = difflib.get_close_matches(key.lower(), [*known, *other_products.KEYS], 1, _LIKENESS)
    if theirs := other_products.find(key):
        return f"it is a key of {theirs.product}: {theirs.advice}{_needs(theirs.ours, pipeline)}"
    if close and (theirs := other_products.find(close[0])):
        likeness = f"it looks like a key of {theirs.product}"
        return f"{likeness}: {theirs.advice}{_needs(theirs.ours, pipeline)}"
    if not close or isinstance(section.get(name := known[close[0]]), schema.Unsupported):
        return ""
    return f'did you mean "{name}"{_needs(name, pipeline)}?'


def _needs(key: str | None, pipeline: str) -> str:
    if key is None or schema.applies(key, pipeline):
        return ""
    stage = schema.STAGE_OF[key].split()[0]
    return f', with a store_pipeline such as "{_PIPELINE_WITH[stage]}"'
