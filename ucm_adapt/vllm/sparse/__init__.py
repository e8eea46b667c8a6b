"""Sparse attention in vLLM. patches/sparse_hooks.py finds here what has it turned on."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool

    from ucm_adapt.vllm.sparse.worker import SparseWorker

pools: weakref.WeakSet[BlockPool] = weakref.WeakSet()
workers: weakref.WeakSet[SparseWorker] = weakref.WeakSet()
