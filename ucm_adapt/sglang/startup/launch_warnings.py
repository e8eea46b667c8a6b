"""Warns of a launch that works, but not as its operator may expect."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.environ import envs

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import flag
from ucm_adapt.config import Settings
from ucm_adapt.sglang.runtime.launch import has_unpatched_tokenizers
from ucm_adapt.sglang.runtime.trees import forms_chunks

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

# Where each page is a file, pages of fewer tokens than this make storage slow.
_SMALL_PAGE = 16


def launch_warnings(
    controller: HiCacheController, config: HiCacheStorageConfig, settings: Settings | None = None
) -> list[str]:
    warnings = []
    if not is_active("sglang"):
        warnings.append(
            "without ENABLE_UCM_PATCH=1, no request can opt out of the store: SGLang drops "
            'kv_transfer_params, and "extra_key": "ucm:bypass" is a key like any other'
        )
    elif envs.SGLANG_RUST_SERVER.get():
        warnings.append(
            "with SGLANG_RUST_SERVER, kv_transfer_params cannot opt a request out of the store: "
            "that server drops it"
        )
    elif has_unpatched_tokenizers():
        warnings.append(
            "with --tokenizer-worker-num above 1, kv_transfer_params cannot opt a request out of "
            'the store on this SGLang release: use "extra_key": "ucm:bypass"'
        )
    if config.pp_size > 1 and not flag("sglang", "stages_save_at_their_own_pace"):
        warnings.append(
            "with --pp-size above 1, this SGLang release stops a later stage until it has saved "
            "what the first has: give every stage storage of the same speed, or upgrade SGLang"
        )
    if config.tp_lcm_size:
        warnings.append("tp_lcm_size has no effect: only servers of one --tp-size share pages")
    return warnings + _single_page_warnings(controller, settings)


def _single_page_warnings(controller: HiCacheController, settings: Settings | None) -> list[str]:
    """Warns of a launch that cannot form chunks, if that makes a difference to it."""
    if not is_active("sglang"):
        cause = "without ENABLE_UCM_PATCH=1"
    elif not forms_chunks(controller):
        cause = "with --hicache-write-policy write_back"
    else:
        return []
    warnings = []
    if controller.page_size < _SMALL_PAGE:
        warnings.append(
            f"{cause}, each page is saved by itself, and --page-size {controller.page_size} makes "
            "storage slow: use 64 or more if the model allows it"
        )
    if settings is not None and settings.chunk_tokens != Settings(settings.store).chunk_tokens:
        warnings.append(
            f"chunk_tokens has no effect on saves {cause}: each page is saved by itself"
        )
    return warnings
