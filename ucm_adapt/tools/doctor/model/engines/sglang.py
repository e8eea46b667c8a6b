"""Starts SGLang's first scheduler with our backend, and stops once it has its radix tree."""

from __future__ import annotations

import argparse
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.sglang.storage import settings as our_settings
from ucm_adapt.sglang.storage.transfers import Kind
from ucm_adapt.tools.doctor.model.engines import ONE_STAGE
from ucm_adapt.tools.doctor.model.simulation.stand_ins import StandIn
from ucm_adapt.tools.doctor.model.simulation.steps import (
    answer,
    leave_out,
    run_until,
    throw_past_handlers,
    wrap,
)
from ucm_adapt.tools.doctor.model.verdict import Cache, Unit

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

    from ucm_adapt.sglang.startup.rank_pools import RankPools

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_LOADER = "sglang.srt.model_loader.loader"
# More than any host pool needs, since whether it fits is not our question.
_HOST_BYTES = 1 << 50


class SglangStart:
    def __init__(self) -> None:
        self.assumptions: list[str] = []
        self.bypasses: list[str] = []
        self._pools: RankPools | None = None
        _leave_out_weights()
        _leave_out_hardware()

    def configure(
        self, model: str, flags: Sequence[str], settings: Mapping[str, object]
    ) -> str | None:
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import prepare_server_args

        self._scratch_settings = {**our_settings.DYNAMIC, **settings}
        load_plugins()
        wrap("sglang.srt.server_args:ServerArgs.from_cli_args", self._complete_flags)
        self._args = args = prepare_server_args(["--model-path", model, *flags])
        if not _names_our_backend(args):
            return f"--hicache-storage-backend {args.hicache_storage_backend} is not our backend"
        # Older releases settle the flags as they parse them.
        if hasattr(args, "resolve_once"):
            args.resolve_once()
        args.check_server_args()
        if args.pp_size > 1:
            self.assumptions.append(ONE_STAGE)
        return None

    def build(self) -> list[Cache]:
        from sglang.srt.managers.scheduler import run_scheduler_process

        # The function takes a rank for each kind of parallelism that the release has.
        parameters = inspect.signature(run_scheduler_process).parameters.values()
        arguments: dict[str, object] = {p.name: 0 for p in parameters if p.default is p.empty}
        arguments |= {"server_args": self._args, "port_args": StandIn(), "dp_rank": None}
        # SGLang's own handler would send SIGQUIT to the doctor.
        throw_past_handlers(f"{_SCHEDULER}.__init__")
        wrap("ucm_adapt.sglang.startup.rank:Rank.__init__", self._open_scratch_store)
        wrap("ucm_adapt.sglang.startup.rank_pools:RankPools.__init__", self._keep_pools)
        caches: list[Cache] = run_until(
            f"{_SCHEDULER}.init_running_status",
            lambda: run_scheduler_process(**arguments),
            self._read_pools,
        )
        return caches

    def _complete_flags(self, create: Callable[..., object], args: argparse.Namespace) -> object:
        args.skip_tokenizer_init, args.node_rank, args.enable_trace = True, 0, False
        if args.hicache_storage_backend is None:
            args.hicache_storage_backend = "dynamic"
            if not args.disaggregation_decode_enable_offload_kvcache:
                args.enable_hierarchical_cache = True
            args.hicache_storage_backend_extra_config = json.dumps(self._scratch_settings)
            self.assumptions.append("--hicache-storage-backend names ucm, with a directory")
        return create(args)

    def _open_scratch_store(
        self,
        init: Callable[..., None],
        rank: object,
        scheduler: Scheduler,
        controller: Any,
        config: HiCacheStorageConfig,
    ) -> None:
        """Judges the launch's own settings, but keeps the backend away from their store."""
        from ucm_adapt.sglang.startup import support
        from ucm_adapt.sglang.startup.rank import without_hicaches_keys

        store = our_settings.read(without_hicaches_keys(config.extra_config)).store
        support.require_supported_launch(scheduler, controller, config, store)
        config.extra_config = dict(self._scratch_settings)
        init(rank, scheduler, controller, config)

    def _keep_pools(
        self, init: Callable[..., None], pools: RankPools, *args: object, **kwargs: object
    ) -> None:
        init(pools, *args, **kwargs)
        self._pools = pools

    def _read_pools(self, _: object, scheduler: Scheduler) -> list[Cache]:
        from ucm_adapt.sglang.startup import unused_backend

        # A decode server's offload builds the backend itself, and newer releases do that later.
        if self._pools is None and self._args.disaggregation_decode_enable_offload_kvcache:
            scheduler.request_retirer = StandIn()
            scheduler.maybe_init_decode_offload_manager()
        if self._pools is None:
            raise unused_backend.not_built_error(scheduler)
        if scheduler.model_config.is_multimodal:
            self.bypasses.append("an image or other media")
        return list(_caches(self._pools, scheduler))


def _names_our_backend(args: Any) -> bool:
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    text = args.hicache_storage_backend_extra_config
    extra_config, *_ = HybridCacheController.parse_storage_backend_extra_config(text)
    return our_settings.is_ours(args.hicache_storage_backend, extra_config)


def _caches(pools: RankPools, scheduler: Scheduler) -> Iterator[Cache]:
    from ucm_adapt.sglang.runtime.pool_records import name_of
    from ucm_adapt.sglang.runtime.pools import describe

    # A sidecar, such as an indexer's pool, has a page wherever the pool that it follows has one.
    sidecars = getattr(scheduler.tree_cache, "sidecar_pool_specs", ())
    followed = {name_of(each.pool_name): name_of(each.indices_from_pool) for each in sidecars}
    for name, record in pools.records.items():
        kind = pools.records[followed.get(name, name)].kind
        size, page_tokens = describe(name, record.host)["bytes"], pools.pages[name].page_size
        unit, window = Unit.STATE, None
        if kind is Kind.WINDOW:
            unit, window = Unit.WINDOW, int(scheduler.sliding_window_size)
            size *= -(-window // page_tokens)
        elif kind is not Kind.STATE:
            unit, size = Unit.TOKEN, size / page_tokens
        if size:
            yield Cache(f"the {name} pool", unit, size * pools.count_shards(name), size, window)


def _name_attention_backends(_: object, scheduler: Scheduler) -> None:
    """Chooses the attention backends, which our rules read, but does not build their kernels."""
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup

    from ucm_adapt.sglang.runtime.drafts import draft_runners

    for runner in (scheduler.tp_worker.model_runner, *draft_runners(scheduler)):
        names = attention_backend_setup.resolve_attention_backend_strs(model_runner=runner)
        runner.prefill_attention_backend_str = names.prefill
        runner.decode_attention_backend_str = names.decode
        runner.attn_backend = StandIn()


def _leave_out_weights() -> None:
    def dummy_loader(*_: object, **__: object) -> object:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader.loader import DummyModelLoader

        return DummyModelLoader(LoadConfig(load_format="dummy"))

    def build_layers(load: Callable[..., object], *args: object, **kwargs: object) -> object:
        return run_until(
            f"{_LOADER}:_initialize_model",
            lambda: load(*args, **kwargs),
            lambda initialize, *args, **kwargs: initialize(*args, **kwargs),
        )

    wrap(f"{_LOADER}:get_model_loader", dummy_loader)
    wrap(f"{_LOADER}:DummyModelLoader.load_model", build_layers)
    wrap("sglang.srt.distributed.utils:get_pp_indices", lambda _, layers, *a, **kw: (0, layers))
    answer("ucm_adapt.sglang.namespace.fingerprint:fingerprint_weights", "")


def _leave_out_hardware() -> None:
    def group_alone(init: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Turns off each of a group's ways to reach other ranks, such as `use_pynccl`."""
        init(*args, **kwargs | {name: False for name in kwargs if name.startswith("use_")})

    def allocate(_: object, shape: Sequence[int], dtype: torch.dtype, **__: object) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    wrap("sglang.srt.distributed.parallel_state:GroupCoordinator.__init__", group_alone)
    wrap("sglang.srt.mem_cache.storage.mmap.mmap_allocator:alloc_mmap", allocate)
    wrap("psutil:virtual_memory", lambda read: read()._replace(available=_HOST_BYTES))
    answer("sglang.srt.mem_cache.pool_host.base:host_memory_budget_bytes", _HOST_BYTES)
    answer("sglang.srt.utils.common:get_nvgpu_memory_capacity", torch.cuda.mem_get_info()[1] >> 20)
    answer("sglang.srt.utils.device:is_confidential_compute", False)
    answer("sglang.kernels.jit.utils.compile.loader:load_jit", StandIn())
    wrap(f"{_SCHEDULER}.init_all_attention_backends", _name_attention_backends)
    leave_out(
        # It reads the signature of a kernel, which is a stand-in.
        "sglang.srt.arg_groups.model_overrides.kimi_k3:_require_kimi_k3_cutedsl_dcp_support",
        "sglang.srt.distributed.device_communicators.mooncake_transfer_engine:"
        "maybe_init_shared_mooncake_transfer_engine",
        "sglang.srt.managers.scheduler:configure_scheduler_process",
        "sglang.srt.mem_cache.pool_host.common:_cuda_host_register",
        "sglang.srt.mem_cache.utils:get_hash_str",
        f"{_SCHEDULER}.init_ipc_channels",
        f"{_SCHEDULER}.init_idle_sleeper",
        f"{_SCHEDULER}.init_all_cuda_graphs",
        f"{_RUNNER}.prewarm_sampling",
        f"{_RUNNER}.maybe_precompile_model_kernels_after_loading",
    )
