"""Starts vLLM's engine core with its first worker, and stops once it has a KV cache manager."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ucm_adapt.config import read_mapping
from ucm_adapt.tools.doctor.model.engines import ONE_STAGE
from ucm_adapt.tools.doctor.model.simulation.stand_ins import StandIn
from ucm_adapt.tools.doctor.model.simulation.steps import (
    answer,
    leave_out,
    override,
    run_until,
    wrap,
)
from ucm_adapt.tools.doctor.model.verdict import Cache, Unit

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu_worker import Worker

    from ucm_adapt.vllm.layers.record import LayerGroup
    from ucm_adapt.vllm.planner.groups import Group
    from ucm_adapt.vllm.worker.contents import PageContents

_PLATFORM = "vllm.platforms.cuda.NonNvmlCudaPlatform"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
# More than the longest prompt of any model needs, since whether the KV fits is not our question.
_KV_CACHE_BYTES = 1 << 44
# These flags leave each layer's KV as it is, and spare the start what it cannot have here.
_WHILE_BUILDING: dict[str, object] = {
    "load_format": "dummy",
    "model_loader_extra_config": {},
    "enforce_eager": True,
    "language_model_only": True,
    "distributed_executor_backend": "mp",
    "pipeline_parallel_size": 1,
    "nnodes": 1,
    "node_rank": 0,
    # Each of these would listen on a port, or connect to one.
    **dict.fromkeys(("ec_transfer_config", "kv_events_config", "weight_transfer_config")),
    **dict.fromkeys(("otlp_traces_endpoint", "collect_detailed_traces")),
}
_PLAIN_REQUEST: dict[str, object] = {
    "lora_request": None,
    "mm_features": [],
    "prompt_embeds": None,
    "resumable": False,
    "sampling_params": SimpleNamespace(extra_args=None),
}


class VllmStart:
    def __init__(self) -> None:
        self.assumptions: list[str] = []
        self.bypasses: list[str] = []
        # Each cache group's layers, and how many different shards of it the ranks hold.
        self._groups: list[tuple[LayerGroup, int]] = []
        _pretend_platform()
        _leave_out_hardware()

    def configure(
        self, model: str, flags: Sequence[str], settings: Mapping[str, object]
    ) -> str | None:
        from vllm.config import KVTransferConfig

        from ucm_adapt.vllm.startup import connector_names

        self._args = args = _parse(model, flags)
        args.model, args.skip_tokenizer_init = model, True
        if args.kv_transfer_config is None:
            args.kv_transfer_config = KVTransferConfig(
                kv_connector="UCMConnector",
                kv_connector_module_path="ucm_adapt.vllm",
                kv_role="kv_both",
                kv_connector_extra_config=dict(settings),
            )
            self.assumptions.append("--kv-transfer-config names UCMConnector, with a directory")
        transfer = args.kv_transfer_config
        if not (ours := connector_names.our_extra_configs(transfer)):
            return f"--kv-transfer-config names {transfer.kv_connector}, which is not our connector"
        if any(read_mapping(each).sparse for each in ours):
            self.assumptions.append("sparse attention can run on this model's layers")
        config = self._create_config()
        if config.parallel_config.pipeline_parallel_size > 1:
            self.assumptions.append(ONE_STAGE)
        self.bypasses += _bypassed_inputs(config)
        return None

    def build(self) -> list[Cache]:
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.executor.uniproc_executor import UniProcExecutor

        vars(self._args).update(_WHILE_BUILDING)
        self._config = config = self._create_config()
        wrap(f"{_WORKER}.initialize_from_config", self._judge_layers)
        caches: list[Cache] = run_until(
            "vllm.v1.core.kv_cache_manager:KVCacheManager.__init__",
            lambda: EngineCore(config, UniProcExecutor, False),
            self._judge_groups,
        )
        return caches

    def _create_config(self) -> VllmConfig:
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext

        arguments = AsyncEngineArgs.from_cli_args(self._args)
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)

    def _judge_layers(self, _: object, worker: Worker, kv_cache_config: KVCacheConfig) -> None:
        """Takes the place of the step in which a worker allocates its KV and builds a connector."""
        from ucm_adapt.vllm.layers import specs
        from ucm_adapt.vllm.startup import support
        from ucm_adapt.vllm.transfer.ranks import RankGrid

        config, parallel = self._config, self._config.parallel_config
        support.require_supported_launch(config, kv_cache_config)
        support.require_supported_layers(config)
        support.require_fixed_scales(worker.get_model(), config.model_config)
        contents = _page_contents(worker)
        grid = RankGrid(
            parallel.tensor_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )
        for layers in specs.layers_by_group(kv_cache_config, grid.decode_context):
            is_split = any(layer.token_shards > 1 for layer in layers.values())
            equal = grid.with_equal_kv(0, contents.replicas(layers), splits_tokens=is_split)
            self._groups.append((layers, grid.size // len(equal)))

    def _judge_groups(
        self, init: Callable[..., None], manager: KVCacheManager, *args: Any, **kwargs: Any
    ) -> list[Cache]:
        from ucm_adapt.vllm.metadata import Handshake
        from ucm_adapt.vllm.scheduler import handshake
        from ucm_adapt.vllm.scheduler.block_pool import groups_of

        init(manager, *args, **kwargs)
        shards = {
            index: 0
            for index, (layers, _) in enumerate(self._groups)
            if any(layer.stored_bytes for layer in layers.values())
        }
        ranks = [Handshake(0, shards, None, 0, {}, {}, format_1_shards=shards)]
        groups = groups_of(manager, ranks)
        handshake.require_supported_groups(groups, ranks)
        return [cache for group in groups for cache in _caches(group, *self._groups[group.index])]


def _page_contents(self: Worker) -> PageContents:
    """`PageContents` looks for the worker among its callers' `self`."""
    from ucm_adapt.vllm.worker.contents import PageContents

    return PageContents(self.vllm_config)


def _caches(group: Group, layers: LayerGroup, shards: int) -> Iterator[Cache]:
    # The shortest prompt of which a hit skips something is as long as the window.
    window = bisect.bisect(range(sys.maxsize), 0, key=group.skipped_tokens)
    for layer in layers.values():
        kind = "indexer" if layer.is_indexer else layer.kind.value
        size = layer.stored_bytes / layer.block_tokens
        if layer.is_state:
            yield Cache(kind, Unit.STATE, layer.stored_bytes * shards, layer.stored_bytes)
        elif window < sys.maxsize:
            yield Cache(kind, Unit.WINDOW, size * window * shards, size * window, window)
        else:
            yield Cache(kind, Unit.TOKEN, size * shards, size)


def _bypassed_inputs(config: VllmConfig) -> list[str]:
    """Shows the scheduler's rules an ordinary request with each input that the launch accepts."""
    from ucm_adapt.vllm.scheduler import bypass
    from ucm_adapt.vllm.scheduler.media.items import MediaItems

    model, inputs = config.model_config, dict[str, object]()
    if config.lora_config is not None:
        inputs["lora_request"] = SimpleNamespace(load_inplace=False)
    if model.multimodal_config is not None and model.multimodal_config.get_limit_per_prompt(
        "image"
    ):
        inputs["mm_features"] = [SimpleNamespace(modality="image", identifier="0" * 64)]
    if model.enable_prompt_embeds:
        inputs["prompt_embeds"] = object()
    media, reasons = MediaItems(config), []
    for name, value in inputs.items():
        request = SimpleNamespace(**_PLAIN_REQUEST | {name: value})
        reasons.append(bypass.uncovered_input(request) or media.bypass_reason(request))
    return [reason for reason in reasons if reason]


def _parse(model: str, flags: Sequence[str]) -> Any:
    """Parses the flags as `vllm serve` does, which also loads the plugins."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser.parse_args(["serve", model, *flags])


def _pretend_platform() -> None:
    import torch

    answer("vllm.platforms:resolve_current_platform_cls_qualname", _PLATFORM)
    answer("vllm.platforms.cuda:_cuda_device_count_stateless", torch.cuda.device_count())
    # vLLM would import the model's class in a process of its own, which has no simulation.
    wrap("vllm.model_executor.models.registry:_run_in_subprocess", lambda _, inspect: inspect())
    wrap("vllm.utils.torch_utils:get_accelerator_view_from_cpu_tensor", lambda _, tensor: tensor)


def _leave_out_hardware() -> None:
    answer("vllm.distributed.parallel_state:_node_count", 1)
    answer(
        "vllm.platforms.cuda:NonNvmlCudaPlatform.get_device_communicator_cls",
        f"{StandIn.__module__}.{StandIn.__name__}",
    )
    answer(
        "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.create_connector",
        StandIn(),
    )
    answer(f"{_WORKER}.determine_available_memory", _KV_CACHE_BYTES)
    answer(f"{_WORKER}.extensible_kv_cache_unsupported_reason", "nothing is allocated")
    answer(f"{_WORKER}.compile_or_warm_up_model", StandIn())
    # The pool has a Python object for each block.
    override("vllm.v1.core.block_pool:BlockPool.__init__", num_gpu_blocks=2)
    leave_out(
        "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.create_from_process_group",
        "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights",
        "vllm.model_executor.model_loader.utils:process_weights_after_loading",
        "vllm.v1.executor.uniproc_executor:UniProcExecutor.shutdown",
    )
