"""Implements vLLM's KV connector interface.

vLLM builds one connector in its scheduler and one in each worker. Each hook only passes the call on
to `SchedulerSide` or to `WorkerSide`. docs/architecture.md follows one request through them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from ucm_adapt import log
from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.activation import is_active
from ucm_adapt.config import read_mapping
from ucm_adapt.vllm import events
from ucm_adapt.vllm.metadata import Handshake, UCMConnectorMetadata, UCMWorkerMetadata
from ucm_adapt.vllm.metrics import PromMetrics, Stats, stats_of
from ucm_adapt.vllm.scheduler import bypass, deferrals
from ucm_adapt.vllm.scheduler.side import SchedulerSide
from ucm_adapt.vllm.sparse.connector import SparseAttention
from ucm_adapt.vllm.startup import layerwise, other_connectors, outputs, support
from ucm_adapt.vllm.worker import hosts
from ucm_adapt.vllm.worker.side import WorkerSide

if TYPE_CHECKING:
    import torch
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
    from vllm.forward_context import ForwardContext
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

# How long a shutdown waits for writes. There are seldom any, since an idle engine keeps stepping
# until our saves have ended.
_DRAIN_S = 1.0
_UNPATCHED = (
    "without ENABLE_UCM_PATCH=1, a change of weights can go unnoticed, requests with an adapter "
    "or media bypass, and faults that vLLM has with slow loads are not mended"
)


class UCMConnector(KVConnectorBase_V1, SupportsHMA):
    """The class that `--kv-transfer-config` names. `SupportsHMA` lets it serve hybrid models."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log.configure()
        if role is KVConnectorRole.WORKER:
            # This is a collective call, so it comes before any refusal: a rank that raised first
            # would leave the others waiting in it.
            hosts.ranks_sharing_memory(vllm_config.parallel_config)
        support.require_supported_launch(vllm_config, kv_cache_config)
        outputs.require_supported_routing(vllm_config)
        settings = read_mapping(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._layerwise = settings.use_layerwise
        self._restores: list[deferrals.Restore] = []  # to call once this step is scheduled
        self._sparse = SparseAttention(vllm_config, settings.sparse)
        if role is KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerSide(vllm_config, settings)
            self._store = self._scheduler.store
            if not is_active("vllm"):
                log.logger.warning(_UNPATCHED)
        else:
            self._worker = WorkerSide(vllm_config, kv_cache_config, settings)
            self._store = self._worker.store

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """A full CUDA graph would replay the layers without their hooks."""
        settings = read_mapping(extra_config)
        return settings.sparse is not None or layerwise.is_possible(settings, enclosing(VllmConfig))

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return stats_of(data)

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        """Only the scheduler has stats, since the workers' metrics come in their reports."""
        if self.role is not KVConnectorRole.SCHEDULER:
            return None
        snapshot = self._scheduler.take_metrics()
        return stats_of(snapshot) if snapshot else None

    def shutdown(self) -> None:
        self._sparse.close()
        if self.role is KVConnectorRole.SCHEDULER:
            self._scheduler.close(_DRAIN_S)
        else:
            events.remove_worker(self._worker)
        if self._store is not None:
            self._store.close(_DRAIN_S)

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a dropped save is only a later miss

    @property
    def has_unordered_loads(self) -> bool:
        # Our copies wait for all that the compute stream has queued, a draft's writes included.
        # True would hold every step's output back until its draft had run.
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        # A polled result can reach the scheduler with another step's output. But the failure of a
        # layerwise load has to come with the output of the very pass that it spoiled.
        return not self._layerwise

    # The scheduler's hooks.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        self._scheduler.on_handshake(list(metadata.values()))
        self._sparse.start_scheduler(self._scheduler.engine)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.bypass_reason(request) is None and bypass.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        match = self._scheduler.match(request, num_computed_tokens)
        deferrals.note_answer(request, is_deferred=match is None)
        if match is None:
            if restore := deferrals.lift_hit_limit(request):
                self._restores.append(restore)
            return None, False
        return match.tokens, match.tokens > 0 and not match.layerwise

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.on_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> UCMConnectorMetadata:
        while self._restores:
            self._restores.pop()()
        return UCMConnectorMetadata(
            self._scheduler.build_plan(scheduler_output),
            sparse_requests=self._sparse.scheduled_requests(scheduler_output),
        )

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if connector_output.finished_recving:
            self._scheduler.on_loads_ended(connector_output.finished_recving)
        metadata: UCMWorkerMetadata | None = connector_output.kv_connector_worker_meta
        if metadata is not None:
            self._scheduler.apply_report(metadata.report)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        # False lets vLLM free the request's blocks now: each save has pinned those that it needs.
        return False, self._scheduler.on_finished(request)

    def has_pending_push_work(self) -> bool:
        """True keeps an idle engine stepping, and keeps a pause from unmapping the KV cache."""
        return self._scheduler.wants_step()

    def has_pending_block_frees(self) -> bool:
        """vLLM asks when a running request finds no free block. On True, it preempts nobody."""
        return self._scheduler.will_free_blocks()

    def reset_cache(self) -> bool:
        self._scheduler.planner.reset()
        log.logger.info("dropped pending saves and blocks in memory; files are shared, and stay")
        return True

    # The workers' hooks.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> Handshake:
        self._sparse.start_worker()
        return self._worker.handshake()

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        """Starts the saves too: they are of earlier steps, and this hook runs in empty steps."""
        metadata: UCMConnectorMetadata = self._get_connector_metadata()
        self._worker.start(metadata.plan)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        return None, self._worker.poll(finished_req_ids) or None

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results: KVConnectorTransferResults = super().get_transfer_results(finished_req_ids)
        results.failed_recving |= self._worker.take_failed_requests()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def build_connector_worker_meta(self) -> UCMWorkerMetadata | None:
        report = self._worker.transfers.take_report()
        return UCMWorkerMetadata(report) if report else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.wait_for_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """Saves nothing, since blocks are saved whole in a later step. A load reads ahead here."""
        self._worker.layer_is_done()

    def wait_for_save(self) -> None:
        """Pins keep a save's blocks safe, so the forward pass need not wait."""

    def unregister_kv_caches(self) -> None:
        self._worker.before_sleep()


def __getattr__(name: str) -> object:
    """Explains the error if `--kv-offloading-size` makes vLLM seek its own connector here."""
    other_connectors.refuse_as_replacement(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
