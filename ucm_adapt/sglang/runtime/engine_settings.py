"""Judges a launch by `compat/settings/sglang.toml`, the table of SGLang's settings.

The table says of each setting whether it is harmless, belongs in the namespace, or is refused.
"""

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
    """Returns the flags of this launch that the table refuses."""
    return _outcome().refused


def namespace_fields(
    ranks: Sequence[Mapping[str, Any]], has_sparse_attention: bool = False
) -> dict[str, object]:
    """Returns the fields for the settings that shape KV. Most launches have none."""
    outcome = _outcome()
    if is_first():
        outcome.warn()
    keyed = outcome.keyed[Key.NAMESPACE]
    if has_sparse_attention:
        keyed |= outcome.keyed[Key.SPARSE_ATTENTION]
    # Where the layout already shows this setting, a second field would only change existing ids.
    if all(rank["kv_layout"][KV]["format"] == "hnd" for rank in ranks):
        keyed.pop("SGLANG_USE_HND_KVCACHE", None)
    return {"settings": portable(keyed)} if keyed else {}


def _outcome() -> Outcome:
    """Judges the flags as SGLang has resolved them, which can differ from what the user typed."""
    context = runtime_context.get_context()
    server_args_type = type(context.server_args)
    defaults = defaults_of(server_args_type)
    settings = []
    for name, group in namespace_of(server_args_type).items():
        value = context.config_leaf(name)
        settings.append(Setting(name, group, value, is_default(value, defaults.get(name))))
    return judge("sglang", settings)
