"""Gives SGLang our backend by name, and tells the backend what HiCache's interface leaves out.

A backend sees only page hashes and host memory. These patches show it the requests and the weight
updates, through `ucm_adapt.sglang.events`, and make the hashes differ wherever the KV does. They
also tie each prefetch and backup to its request's tokens, so that pages can be stored in chunks.
"""

from __future__ import annotations

import argparse
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import flag
from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.sglang import events
from ucm_adapt.sglang.runtime import trees
from ucm_adapt.sglang.scheduler import request_keys, request_params
from ucm_adapt.sglang.storage import settings

if TYPE_CHECKING:
    import torch
    from sglang.srt.disaggregation.decode_kvcache_offload_manager import (
        DecodeKVCacheOffloadManager,
    )
    from sglang.srt.lora.lora import LoRAAdapter
    from sglang.srt.managers.cache_controller import (
        HiCacheController,
        PrefetchOperation,
        StorageOperation,
    )
    from sglang.srt.managers.io_struct import CheckWeightsReqInput, TokenizedGenerateReqInput
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolTransfer
    from sglang.srt.mem_cache.hiradix_cache import HiRadixCache
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
    from sglang.srt.mem_cache.pool_host.group import HostPoolGroup
    from sglang.srt.mem_cache.radix_cache import RadixCache, TreeNode
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
    from sglang.srt.model_executor.model_runner import ModelRunner

# With --dcp-size, SGLang accepts only the backends "file" and "mooncake". Ours is then attached
# under the second name, to which SGLang passes places in the host pool, and not copies of pages.
_BORROWED_NAME = "mooncake"


@patch("sglang.srt.server_args:ServerArgs.add_cli_args")
def offer_name(wrapped: Call[None], parser: argparse.ArgumentParser) -> None:
    """Accept `--hicache-storage-backend ucm`, which is not in SGLang's fixed list of backends."""
    wrapped()
    for action in parser._actions:
        if action.dest == "hicache_storage_backend" and action.choices is not None:
            action.choices = [*action.choices, settings.NAME]


@patch("sglang.srt.server_args:ServerArgs.from_cli_args")
def imply_hierarchy(wrapped: Call[object], args: argparse.Namespace) -> object:
    """Turn HiCache on for our backend, or SGLang would accept the name and store nothing.

    A decode server has no radix tree unless it asks for one, and cannot have HiCache without it.
    """
    if getattr(args, "hicache_storage_backend", None) == settings.NAME and (
        args.disaggregation_mode != "decode" or args.disaggregation_decode_enable_radix_cache
    ):
        args.enable_hierarchical_cache = True
    return wrapped()


@patch("sglang.srt.model_executor.model_runner:ModelRunner.load_model")
def refuse_before_weights(wrapped: Call[None], self: ModelRunner) -> None:
    """Refuse a launch before its weights load. SGLang builds the backend last, minutes later."""
    from ucm_adapt.sglang.startup import preflight

    # The check is a collective call, and only the last pipeline stage loads a draft model.
    if not self.is_draft_worker:
        preflight.require_sound_launch()
    return wrapped()


@patch("sglang.srt.model_loader.loader:_initialize_model")
def watch_loading(wrapped: Call[torch.nn.Module]) -> torch.nn.Module:
    """Sample the checkpoint as it is read, since some kernels later hide weights from us.

    This happens whichever backend the launch names, as ours can be attached to a running server.
    """
    from ucm_adapt.model import loading

    return loading.watch(wrapped)


@patch("sglang.srt.managers.cache_controller:HiCacheController.attach_storage_backend")
def attach_by_name(
    wrapped: Call[None],
    self: HiCacheController,
    storage_backend: str,
    storage_backend_extra_config: dict[str, Any] | None,
) -> None:
    """Build our backend when the launch names `ucm`, or upstream's module, which is not installed.

    SGLang can build a backend that it does not know only as a `dynamic` one. With --dcp-size it
    refuses that too, so ours borrows a name that it accepts, and `build_under_dcp` builds ours.
    """
    from ucm_adapt.sglang.runtime.launch import resolved

    extra = storage_backend_extra_config or {}
    if not settings.is_ours(storage_backend, extra):
        return wrapped()
    has_dcp = flag("sglang", "stores_decode_context") and resolved().decode_context_ranks > 1
    name = _BORROWED_NAME if has_dcp else "dynamic"
    wrapped(storage_backend=name, storage_backend_extra_config=extra | settings.DYNAMIC)
    # A later request to change a HiCache policy has to give the name that is recorded here.
    self.storage_backend_type = storage_backend
    return None


@patch("sglang.srt.mem_cache.storage.backend_factory:StorageBackendFactory.create_backend")
def build_under_dcp(
    wrapped: Call[object], backend_name: str, storage_config: HiCacheStorageConfig
) -> object:
    """Build our backend, and not the one whose name `attach_by_name` has borrowed."""
    extra = storage_config.extra_config or {}
    if backend_name == _BORROWED_NAME and settings.is_ours("dynamic", extra):
        return wrapped(backend_name="dynamic")
    return wrapped()


@patch("sglang.srt.managers.scheduler:Scheduler._add_request_to_queue")
def stamp_request(wrapped: Call[None], req: Req) -> None:
    """Key a request by its LoRA adapter's weights, and mark it if it has to bypass the store."""
    events.request_arrived(req, wrapped)


@patch("sglang.srt.lora.lora:LoRAAdapter._normalize_weights")
def hash_adapter_checkpoint(wrapped: Call[None], self: LoRAAdapter) -> None:
    """Hash a LoRA adapter's tensors as its checkpoint has them, which SGLang does not keep.

    This happens whichever backend the launch names, as SGLang reads its first adapters before that.
    """
    request_keys.record_checkpoint(self)
    return wrapped()


@patch("sglang.srt.managers.scheduler:Scheduler.init_request_dispatcher")
def refuse_without_backend(wrapped: Call[None], self: Scheduler) -> None:
    """Refuse a launch that names our backend, if SGLang has built a radix tree without it."""
    from ucm_adapt.sglang.startup import preflight

    if not events.has_backend():
        preflight.refuse_if_named(self)
    return wrapped()


@patch("sglang.srt.entrypoints.http_server:ORJSONRequest.json")
async def note_opt_outs(wrapped: Call[Awaitable[object]]) -> object:
    """Read a request's `kv_transfer_params`, which SGLang is about to drop."""
    body = await wrapped()
    request_params.read_body(body)
    return body


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager._create_tokenized_object")
def pass_on_opt_outs(wrapped: Call[TokenizedGenerateReqInput]) -> TokenizedGenerateReqInput:
    """Send a request's `kv_transfer_params` to the scheduler with each of its prompts."""
    tokenized = wrapped()
    request_params.attach(tokenized.sampling_params)
    return tokenized


@patch("sglang.srt.managers.scheduler:Scheduler._prefetch_kvcache")
def skip_opted_out_loads(wrapped: Call[object], self: Scheduler, req: Req) -> object:
    """Load nothing for a request that has opted out, or that needs every token computed."""
    if events.may_load(req):
        return wrapped()
    # The skipped method also matches the request in the radix tree. Our metrics need that hit.
    req.init_next_round_input(self.tree_cache, cow_mamba=False)
    return None


@patch("sglang.srt.managers.cache_controller:StorageOperation.__init__")
def plan_operation(wrapped: Call[None], self: StorageOperation) -> None:
    """Tie a prefetch or a backup to its request's tokens before a storage thread can take it."""
    wrapped()
    events.operation_created(self)


@patch("sglang.srt.managers.scheduler:Scheduler._prefetch_kvcache")
def look_up_chunks(wrapped: Call[object], req: Req) -> object:
    """Give a prefetch the request's salt and all its tokens, which name its chunks."""
    with events.prefetching(req):
        return wrapped()


@patch("sglang.srt.managers.cache_controller:HiCacheController._page_transfer")
def load_chunks(wrapped: Call[object], operation: PrefetchOperation) -> object:
    """Let a load run across SGLang's batches of 128 pages, and end before its pages are freed."""
    with events.loading(operation):
        return wrapped()


@patch("sglang.srt.managers.schedule_batch:ScheduleBatch.prepare_for_extend")
def place_tails(wrapped: Call[None], self: ScheduleBatch) -> None:
    """Save a tail where a prompt ends, even inside another's node, and none where a step ends."""
    wrapped()
    events.prefill_starts(self)


@patch("sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.write_backup_storage")
def save_chunks(wrapped: Call[None], self: UnifiedRadixCache, node_id: int) -> None:
    """Give a node's backup the nodes before it, in which its first chunk may begin."""
    if not events.has_backend():
        return wrapped()
    seed = request_keys.seed_of(*self.tree_core.prefetch_anchor_info(node_id))
    return events.backup_requested(
        self, seed, lambda: trees.path_in_unified(self, node_id), wrapped
    )


@patch("sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.write_backup_storage")
def keep_back_pages(wrapped: Call[None], self: UnifiedRadixCache, node_id: int) -> None:
    """Save no page of a request that bypasses the store. A backend cannot tell whose a page is."""
    if events.has_backend():
        extra_key = self.tree_core.prefetch_anchor_info(node_id)[0]
        if request_keys.bypasses(extra_key):
            return
    wrapped()


@patch(
    "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController.should_backup"
)
def save_every_ranks_draft(
    wrapped: Call[bool], self: HybridCacheController, transfer: PoolTransfer
) -> bool:
    """Save each rank's heads of a draft, although the first rank saves the latents for all."""
    from ucm_adapt.sglang.runtime.pool_records import DRAFTS_WITH_HEADS, has_heads

    if events.has_backend() and transfer.name in DRAFTS_WITH_HEADS:
        group: HostPoolGroup = self.mem_pool_host
        return has_heads(group.entry_map[transfer.name].host_pool) or wrapped()
    return wrapped()


@patch("sglang.srt.mem_cache.hiradix_cache:HiRadixCache.write_backup_storage")
def save_plain_chunks(wrapped: Call[None], self: HiRadixCache, node: TreeNode) -> None:
    """Do as `save_chunks` in `HiRadixCache`, an older release's tree for non-hybrid models."""
    seed = request_keys.seed_of(node.key.extra_key, node.key.cache_salt)
    events.backup_requested(self, seed, lambda: trees.path_in_hiradix(self, node), wrapped)


@patch("sglang.srt.mem_cache.hiradix_cache:HiRadixCache.write_backup_storage")
def keep_back_plain_pages(wrapped: Call[None], node: TreeNode) -> None:
    """Do as `keep_back_pages` in `HiRadixCache`."""
    if not (events.has_backend() and request_keys.bypasses(node.key.extra_key)):
        wrapped()


@patch(
    "sglang.srt.disaggregation.decode_kvcache_offload_manager:"
    "DecodeKVCacheOffloadManager.offload_kv_cache"
)
def offload_whole_answers(wrapped: Call[bool], self: DecodeKVCacheOffloadManager, req: Req) -> bool:
    """Offload a decode server's answer when it is finished, unless it bypasses the store."""
    return events.may_offload(self, req) and wrapped()


@patch(
    "sglang.srt.disaggregation.decode_kvcache_offload_manager:"
    "DecodeKVCacheOffloadManager._trigger_backup"
)
def save_offloaded_chunks(wrapped: Call[object], req: Req) -> object:
    """Give an offloaded answer's backup the request's salt and prompt, which name its chunks."""
    with events.saving_offload(req):
        return wrapped()


@patch("sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.query_storage_hit_length")
def promise_no_loads(wrapped: Call[int]) -> int:
    """Have a decode server take a prompt's KV from the prefill server, and never from storage.

    SGLang would look the prompt up between two decode steps, and tell the prefill server not to
    send what it has found. If the load then fell short, the request would fail.
    """
    return 0 if events.has_backend() else wrapped()


@patch("sglang.srt.mem_cache.hiradix_cache:HiRadixCache.query_storage_hit_length")
def promise_no_plain_loads(wrapped: Call[int]) -> int:
    """Do as `promise_no_loads` in `HiRadixCache`."""
    return 0 if events.has_backend() else wrapped()


@patch("sglang.srt.mem_cache.utils:get_native_hash")
def seed_page_hashes(
    wrapped: Call[object], token_ids: object, prior_digest: bytes | None
) -> object:
    """Start a chain of page hashes from the salt and `extra_key`, which older releases omit."""
    from sglang.srt.mem_cache.radix_cache import RadixKey

    if events.has_backend() and prior_digest is None and isinstance(token_ids, RadixKey):
        return wrapped(prior_digest=request_keys.seed(token_ids))
    return wrapped()


@patch("sglang.srt.managers.scheduler:Scheduler._prefetch_kvcache")
def salt_first_prefetch(wrapped: Call[None], self: Scheduler, req: Req) -> None:
    """Look up a request with no local hit under its own salt and `extra_key`.

    SGLang takes both from the last node that the request matched. With no match that node is the
    root, which has neither, so the root is given the request's for the length of the call.
    """
    if not events.has_backend():
        return wrapped()
    tree: RadixCache = self.tree_cache
    key = tree.root_node.key
    key.extra_key, key.cache_salt = req.extra_key, req.cache_salt
    try:
        return wrapped()
    finally:
        key.extra_key = key.cache_salt = None


@patch(
    "sglang.srt.managers.scheduler_components.weight_updater:"
    "SchedulerWeightUpdaterManager._observe_weight_load"
)
def notice_new_weights(wrapped: Call[object]) -> object:
    """Bypass the store from any kind of weight update on. SGLang does not tell its backend."""
    events.weights_will_change()
    return wrapped()


@patch(
    "sglang.srt.managers.scheduler_components.weight_updater:"
    "SchedulerWeightUpdaterManager.resume_memory_occupation"
)
def recheck_resumed_weights(wrapped: Call[object], self: SchedulerWeightUpdaterManager) -> object:
    """Bypass the store if released weights come back changed, as they do without a backup."""
    were_released = "weights" in self.offload_tags
    answer = wrapped()
    if were_released and "weights" not in self.offload_tags:
        events.weights_resumed()
    return answer


@patch(
    "sglang.srt.managers.scheduler_components.weight_updater:"
    "SchedulerWeightUpdaterManager.check_weights"
)
def notice_reset_weights(wrapped: Call[object], recv_req: CheckWeightsReqInput) -> object:
    """Bypass the store once `/weights_checker` fills the weights with random numbers."""
    if recv_req.action == "reset_tensors":
        events.weights_will_change()
    return wrapped()
