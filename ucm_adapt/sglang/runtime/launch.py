"""The flags that we read. Newer releases build `ServerArgs` out of groups, at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt import runtime_context

from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler


class Launch(NamedTuple):
    replicas: int
    hosts: int
    decode_context_ranks: int
    disaggregation_mode: str
    kv_events_config: str | None
    has_metrics: bool
    served_model_name: str | None
    forward_hooks: list[dict[str, Any]] | None
    kt_weight_path: str | None
    elastic_ep_backend: str | None
    load_format: str = "auto"


def lists_flags(scheduler: Scheduler) -> Launch:
    flags = scheduler.server_args
    return Launch(
        *(flags.dp_size, flags.nnodes, flags.dcp_size, flags.disaggregation_mode),
        *(flags.kv_events_config, flags.enable_metrics, flags.served_model_name),
        *(flags.forward_hooks, flags.kt_weight_path, flags.elastic_ep_backend),
        flags.load_format,
    )


def groups_flags(scheduler: Scheduler) -> Launch:
    from sglang.srt.arg_groups.fields.disagg import Disagg
    from sglang.srt.arg_groups.fields.exec_ import ExecMoe
    from sglang.srt.arg_groups.fields.model import Model
    from sglang.srt.arg_groups.fields.observability import Observability
    from sglang.srt.arg_groups.fields.parallel import Parallel
    from sglang.srt.arg_groups.fields.serving import Serving

    flags: Any = scheduler.server_args
    parallel: Parallel = flags
    disaggregation: Disagg = flags
    observing: Observability = flags
    serving: Serving = flags
    experts: ExecMoe = flags
    model: Model = flags
    return Launch(
        *(parallel.dp_size, parallel.nnodes, parallel.dcp_size, disaggregation.disaggregation_mode),
        *(observing.kv_events_config, observing.enable_metrics, serving.served_model_name),
        *(observing.forward_hooks, experts.kt_weight_path, experts.elastic_ep_backend),
        model.load_format,
    )


class Resolved(NamedTuple):
    """What SGLang has made of the flags. In newer releases, `ServerArgs` has them only as typed."""

    has_hicache: bool
    storage_backend: str | None
    extra_config: str | None
    offloads_decoded_pages: bool
    device: str
    kv_cache_dtype: str
    pipeline_ranks: int
    prefill_context_ranks: int
    attention_ranks: int


def resolves_listed_flags() -> Resolved:
    from sglang.srt.server_args import ServerArgs

    memory: ServerArgs = runtime_context.get_memory()
    disaggregation: ServerArgs = runtime_context.get_disagg()
    device: ServerArgs = runtime_context.get_device()
    model: ServerArgs = runtime_context.get_model()
    parallel: ServerArgs = runtime_context.get_parallel()
    return Resolved(
        *(memory.enable_hierarchical_cache, memory.hicache_storage_backend),
        memory.hicache_storage_backend_extra_config,
        disaggregation.disaggregation_decode_enable_offload_kvcache,
        *(device.device, model.kv_cache_dtype, parallel.pp_size, parallel.attn_cp_size),
        runtime_context.get_parallel().attn_tp_size,
    )


def resolves_grouped_flags() -> Resolved:
    from sglang.srt.arg_groups.fields.device import Device
    from sglang.srt.arg_groups.fields.disagg import Disagg
    from sglang.srt.arg_groups.fields.memory import Memory
    from sglang.srt.arg_groups.fields.model import Model
    from sglang.srt.arg_groups.fields.parallel import Parallel

    memory: Memory = runtime_context.get_memory()
    disaggregation: Disagg = runtime_context.get_disagg()
    device: Device = runtime_context.get_device()
    model: Model = runtime_context.get_model()
    parallel: Parallel = runtime_context.get_parallel()
    return Resolved(
        *(memory.enable_hierarchical_cache, memory.hicache_storage_backend),
        memory.hicache_storage_backend_extra_config,
        disaggregation.disaggregation_decode_enable_offload_kvcache,
        *(device.device, model.kv_cache_dtype, parallel.pp_size, parallel.attn_cp_size),
        parallel.attn_tp_size,
    )


class Features(NamedTuple):
    """More of what SGLang has resolved: its choice of a cache, and what requests may ask for."""

    no_radix_cache: bool
    lmcache: bool
    flexkv: bool
    tree: str | None
    diffusion: str | None
    deterministic: bool
    multi_item_scoring: bool
    routed_experts: bool
    indexer_topk: bool
    hidden_states: str | None


def lists_features() -> Features:
    from sglang.srt.server_args import ServerArgs

    memory: ServerArgs = runtime_context.get_memory()
    groups: Any = runtime_context.get_exec()
    diffusion: ServerArgs = groups.dllm
    determinism: ServerArgs = groups.deterministic
    has: ServerArgs = groups.features
    return Features(
        *(memory.disable_radix_cache, memory.enable_lmcache, memory.enable_flexkv),
        *(memory.radix_cache_backend, diffusion.dllm_algorithm),
        *(determinism.enable_deterministic_inference, has.enable_mis),
        *(has.enable_return_routed_experts, has.enable_return_indexer_topk),
        has.return_hidden_states_mode,
    )


def groups_features() -> Features:
    from sglang.srt.arg_groups.fields.exec_ import ExecDeterministic, ExecDllm, ExecFeatures
    from sglang.srt.arg_groups.fields.memory import Memory

    memory: Memory = runtime_context.get_memory()
    groups: Any = runtime_context.get_exec()
    diffusion: ExecDllm = groups.dllm
    determinism: ExecDeterministic = groups.deterministic
    has: ExecFeatures = groups.features
    return Features(
        *(memory.disable_radix_cache, memory.enable_lmcache, memory.enable_flexkv),
        *(memory.radix_cache_backend, diffusion.dllm_algorithm),
        *(determinism.enable_deterministic_inference, has.enable_mis),
        *(has.enable_return_routed_experts, has.enable_return_indexer_topk),
        has.return_hidden_states_mode,
    )


def has_no_host_memory_mode() -> bool:
    return False


def lists_host_memory_mode() -> bool:
    from sglang.srt.server_args import ServerArgs

    memory: ServerArgs = runtime_context.get_memory()
    return bool(memory.hicache_host_memory_mode == "buffer_only")


def groups_host_memory_mode() -> bool:
    from sglang.srt.arg_groups.fields.memory import Memory

    memory: Memory = runtime_context.get_memory()
    return bool(memory.hicache_host_memory_mode == "buffer_only")


def keeps_pools_whole() -> bool:
    return False


def may_shard_pools() -> bool:
    from sglang.srt.arg_groups.fields.parallel import Parallel

    parallel: Parallel = runtime_context.get_parallel()
    return bool(parallel.enable_kv_cache_sharding)


def runs_layers_once(scheduler: Scheduler) -> bool:
    return False


def may_loop_layers(scheduler: Scheduler) -> bool:
    from sglang.srt.arg_groups.fields.model import Model

    flags: Any = scheduler.server_args
    model: Model = flags
    return bool(model.training_free_loop)


def tokenizer_workers_load_no_plugins() -> bool:
    """With several workers, each is a new process, in which our patches are not applied."""
    flags: Any = runtime_context.get_serving()
    return bool(flags.tokenizer_worker_num > 1)


def tokenizer_workers_load_plugins() -> bool:
    return False


launch_of = variant("sglang", lists_flags, groups_flags)
resolved = variant("sglang", resolves_listed_flags, resolves_grouped_flags)
features = variant("sglang", lists_features, groups_features)
only_buffers = variant(
    "sglang", has_no_host_memory_mode, lists_host_memory_mode, groups_host_memory_mode
)
shards_pools = variant("sglang", keeps_pools_whole, may_shard_pools)
loops_layers = variant("sglang", runs_layers_once, may_loop_layers)
has_unpatched_tokenizers = variant(
    "sglang", tokenizer_workers_load_no_plugins, tokenizer_workers_load_plugins
)
