"""What the table of SGLang's settings refuses of a launch, and what it adds to the namespace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.arg_groups.arg_utils import namespace_of

from ucm_adapt.compat.settings.launch import Outcome, Setting, defaults_of, is_default, judge
from ucm_adapt.compat.settings.table import Key
from ucm_adapt.model.configs import portable
from ucm_adapt.sglang.runtime.ranks import is_first
from ucm_adapt.sglang.storage.pages import KV


def refused() -> list[str]:
    return _outcome().refused


def namespace_fields(ranks: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Empty for most launches. What the other fields show is left out, to keep their ids."""
    outcome = _outcome()
    if is_first():
        outcome.warn()
    keyed = outcome.keyed[Key.NAMESPACE]
    if all(rank["kv_layout"][KV]["format"] == "hnd" for rank in ranks):
        keyed.pop("SGLANG_USE_HND_KVCACHE", None)
    return {"settings": portable(keyed)} if keyed else {}


def _outcome() -> Outcome:
    """Of the flags as SGLang has resolved them, which can differ from what was typed."""
    context = runtime_context.get_context()
    record = type(context.server_args)
    defaults = defaults_of(record)
    settings = []
    for name, group in namespace_of(record).items():
        value = context.config_leaf(name)
        settings.append(Setting(name, group, value, is_default(value, defaults.get(name))))
    return judge("sglang", settings)
