"""Gives SGLang our backend by name, and page hashes that tell apart all that has other KV."""

from __future__ import annotations

import argparse
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.sglang import events as live
from ucm_adapt.sglang.scheduler import request_keys
from ucm_adapt.sglang.scheduler import request_params as opt_outs
from ucm_adapt.sglang.storage import settings

if TYPE_CHECKING:
    import torch
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.io_struct import CheckWeightsReqInput, TokenizedGenerateReqInput
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )
    from sglang.srt.mem_cache.hiradix_cache import HiRadixCache
    from sglang.srt.mem_cache.radix_cache import RadixCache, TreeNode
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


@patch("sglang.srt.server_args:ServerArgs.add_cli_args")
def offer_name(wrapped: Call[None], parser: argparse.ArgumentParser) -> None:
    """Accept `--hicache-storage-backend ucm`; SGLang's list of backends is closed."""
    wrapped()
    for action in parser._actions:
        if action.dest == "hicache_storage_backend" and action.choices is not None:
            action.choices = [*action.choices, settings.NAME]


@patch("sglang.srt.server_args:ServerArgs.from_cli_args")
def imply_hierarchy(wrapped: Call[object], args: argparse.Namespace) -> object:
    """Turn HiCache on for our backend; without it, SGLang would take the name and store nothing."""
    if getattr(args, "hicache_storage_backend", None) == settings.NAME:
        args.enable_hierarchical_cache = True
    return wrapped()


@patch("sglang.srt.model_executor.model_runner:ModelRunner.load_model")
def refuse_before_weights(wrapped: Call[None]) -> None:
    """End a launch that we would refuse now; SGLang builds its backend last, minutes later."""
    from ucm_adapt.sglang.startup import preflight

    preflight.require_sound_launch()
    return wrapped()


@patch("sglang.srt.model_loader.loader:_initialize_model")
def watch_loading(wrapped: Call[torch.nn.Module]) -> torch.nn.Module:
    """Sample the checkpoint as it is read; some kernels later take weights out of our reach.

    It does so whatever the launch names, since our backend can be attached to a running server.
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
    """Build us as a dynamic backend, for our name or for upstream's module, which is not there."""
    extra = storage_backend_extra_config or {}
    is_upstreams = extra.get("module_path") == settings.UPSTREAM_MODULE
    if storage_backend == settings.NAME or (storage_backend == "dynamic" and is_upstreams):
        wrapped(storage_backend="dynamic", storage_backend_extra_config=extra | settings.DYNAMIC)
        self.storage_backend_type = storage_backend  # which a change of policy has to repeat
    else:
        wrapped()


@patch("sglang.srt.managers.scheduler:Scheduler._add_request_to_queue")
def stamp_request(wrapped: Call[None], req: Req) -> None:
    """Key a request by its adapter's weights, and mark one whose tokens do not decide its KV."""
    for backend in live.backends:
        return backend.admission.admit(req, wrapped)
    return wrapped()


@patch("sglang.srt.managers.scheduler:Scheduler.init_request_dispatcher")
def refuse_without_backend(wrapped: Call[None], self: Scheduler) -> None:
    """End a launch that names our backend, if SGLang has chosen a tree that does not build it."""
    from ucm_adapt.sglang.startup import preflight

    preflight.require_backend(self)
    return wrapped()


@patch("sglang.srt.entrypoints.http_server:ORJSONRequest.json")
async def note_opt_outs(wrapped: Call[Awaitable[object]]) -> object:
    """Read a request's `kv_transfer_params`, which SGLang is about to drop."""
    body = await wrapped()
    opt_outs.note(body)
    return body


@patch("sglang.srt.managers.tokenizer_manager:TokenizerManager._create_tokenized_object")
def pass_on_opt_outs(wrapped: Call[TokenizedGenerateReqInput]) -> TokenizedGenerateReqInput:
    """Send them to the scheduler with each of the request's prompts."""
    tokenized = wrapped()
    opt_outs.attach(tokenized.sampling_params)
    return tokenized


@patch("sglang.srt.managers.scheduler:Scheduler._prefetch_kvcache")
def hold_back_loads(wrapped: Call[object], self: Scheduler, req: Req) -> object:
    """Load nothing for a request that has opted out, or whose output needs every token's pass."""
    if all(backend.admission.may_load(req) for backend in live.backends):
        return wrapped()
    req.init_next_round_input(self.tree_cache, cow_mamba=False)  # the metrics count its local hit
    return None


@patch("sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.write_backup_storage")
def keep_back_pages(wrapped: Call[None], self: UnifiedRadixCache, node_id: int) -> None:
    """Save no page of a marked request; a backend is not told whose pages it gets."""
    if not (
        live.backends and request_keys.bypasses(self.tree_core.prefetch_anchor_info(node_id)[0])
    ):
        wrapped()


@patch("sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.write_backup_storage")
def offer_heads(wrapped: Call[None], self: UnifiedRadixCache, node_id: int) -> None:
    """With a node, save whatever the store has lost of the pages before it."""
    from ucm_adapt.sglang.scheduler.prefix_repair import head_of

    queued = len(self.ongoing_backup)
    wrapped()
    if len(self.ongoing_backup) > queued:
        for backend in live.backends:
            backend.heads.offer(self, head_of(self, node_id))


@patch("sglang.srt.mem_cache.hiradix_cache:HiRadixCache.write_backup_storage")
def keep_back_plain_pages(wrapped: Call[None], node: TreeNode) -> None:
    """The same for the tree that an older release gives a model with one kind of cache."""
    if not (live.backends and request_keys.bypasses(node.key.extra_key)):
        wrapped()


@patch("sglang.srt.mem_cache.hiradix_cache:HiRadixCache.write_backup_storage")
def offer_plain_heads(wrapped: Call[None], self: HiRadixCache, node: TreeNode) -> None:
    """What `offer_heads` does, for that tree."""

    def head() -> Iterator[TreeNode]:
        busy = {each.id for each in self.ongoing_backup.values()}
        parent: TreeNode = node.parent
        while parent is not self.root_node:
            is_filled = parent.backuped and parent.write_through_pending_id is None
            if is_filled and parent.id not in busy:
                yield parent
            parent = parent.parent

    queued = len(self.ongoing_backup)
    wrapped()
    if len(self.ongoing_backup) > queued:
        for backend in live.backends:
            backend.heads.offer(self, head())


@patch("sglang.srt.mem_cache.utils:get_native_hash")
def seed_page_hashes(
    wrapped: Call[object], token_ids: object, prior_digest: bytes | None
) -> object:
    """Start a chain from its salt and extra key; older releases hash the tokens alone."""
    from sglang.srt.mem_cache.radix_cache import RadixKey

    if live.backends and prior_digest is None and isinstance(token_ids, RadixKey):
        return wrapped(prior_digest=request_keys.seed(token_ids))
    return wrapped()


@patch("sglang.srt.managers.scheduler:Scheduler._prefetch_kvcache")
def salt_first_prefetch(wrapped: Call[None], self: Scheduler, req: Req) -> None:
    """Lend the root a request's salt; SGLang takes it from the last match, even from the root."""
    if not live.backends:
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
    """Stop sharing before any kind of weight update; SGLang does not tell its backend."""
    for backend in live.backends:
        backend.sharing.end()
    return wrapped()


@patch(
    "sglang.srt.managers.scheduler_components.weight_updater:"
    "SchedulerWeightUpdaterManager.resume_memory_occupation"
)
def recheck_resumed_weights(wrapped: Call[object], self: SchedulerWeightUpdaterManager) -> object:
    """Stop sharing if released weights come back as garbage, as they do without a backup."""
    were_released = "weights" in self.offload_tags
    answer = wrapped()
    if were_released and "weights" not in self.offload_tags:
        for backend in live.backends:
            backend.sharing.recheck()
    return answer


@patch(
    "sglang.srt.managers.scheduler_components.weight_updater:"
    "SchedulerWeightUpdaterManager.check_weights"
)
def notice_reset_weights(wrapped: Call[object], recv_req: CheckWeightsReqInput) -> object:
    """Stop sharing before `/weights_checker` fills the weights with random numbers."""
    if recv_req.action == "reset_tensors":
        for backend in live.backends:
            backend.sharing.end()
    return wrapped()
