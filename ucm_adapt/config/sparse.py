"""Reads `ucm_sparse_config`. Its first key names a method, and holds that method's settings."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable
from typing import Any

from ucm_adapt.config.document import Node, shorten
from ucm_adapt.config.schema import Honoured, Section
from ucm_adapt.config.values import integer, number, text
from ucm_adapt.sparse.config import BUILT_IN, Budget, SparseConfig, default_budget, methods

KEY = "ucm_sparse_config"

# The settings that every method has.
BUDGET: Section = {
    "sparse_ratio": Honoured(number(0, 1)),
    "init_window_sz": Honoured(integer()),
    "local_window_sz": Honoured(integer(1)),
    "min_blocks": Honoured(integer()),
    "retrieval_stride": Honoured(integer(1)),
}
# The further settings of a built-in method, by the method's name.
OPTIONS: dict[str, Section] = {
    "KVStarMultiStep": {
        "blk_repre_dim_prune_ratio": Honoured(number(0.01, 1)),
        "blk_repre_inner_token_merge": Honoured(integer(1)),
    },
}


def read(
    node: Node,
    read_section: Callable[[dict[str, Node], Section, str], dict[str, Any]],
    warn: Callable[[Node, str, str], None],
) -> SparseConfig:
    """Read the value of `ucm_sparse_config`, with the resolver's `read_section` and `warn`."""
    if not isinstance(node.value, dict):
        raise node.error(f'{KEY} needs a method, as in "ESA: {{}}", not {node.describe()}')
    (method, settings), *others = node.value.items()
    _require_known(method, settings)
    for other, other_settings in others:
        warn(other_settings, other, f"the first key of {KEY} picks the method")
    entries = {} if settings.value is None else settings.value
    if not isinstance(entries, dict):
        raise settings.error(f'{method} needs "key: value" entries, not {settings.describe()}')

    # Another package's method gets its settings as text, and checks them when a worker builds it.
    own = OPTIONS.get(method, {}) if method in BUILT_IN else dict.fromkeys(entries, Honoured(text))
    values = read_section(entries, {**own, **BUDGET}, f"in {method}")
    budget = {f.name: values.pop(f.name) for f in dataclasses.fields(Budget) if f.name in values}
    return SparseConfig(method, dataclasses.replace(default_budget(method), **budget), values)


def _require_known(method: str, node: Node) -> None:
    if method in BUILT_IN or method in (known := methods()):
        return
    if method == "Blend":
        raise node.error("Blend is not supported: chunks are not reused at new positions")
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(shorten(method).lower(), by_lower, n=1)
    advice = f'did you mean "{by_lower[close[0]]}"?' if close else f"use {', '.join(sorted(known))}"
    raise node.error(f'unknown method "{shorten(method)}" in {KEY}; {advice}')
