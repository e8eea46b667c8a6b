"""Finds what decides how a rank's pages are encoded, and shows in no tensor's shape or type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ucm_adapt.vllm.layers.record import LayerGroup


def fields(groups: Sequence[LayerGroup]) -> dict[str, Any]:
    """Returns more fields for this rank's part of the namespace. Most launches have none."""
    indexers = sum(layer.is_indexer for group in groups for layer in group.values())
    return {"indexer": {"caches": indexers}} if indexers else {}
