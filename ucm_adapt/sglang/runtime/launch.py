"""Reads the flags of the launch that the adapter needs.

Older releases list every flag as a field of `ServerArgs`. Newer ones declare the flags in groups,
such as `Parallel` and `Memory`, and build `ServerArgs` out of the groups at run time. So each
reader here has two variants. They annotate an object with the class that declares its flags, which
lets `ucm-adapt check` verify every flag against a release's source.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt import runtime_context

from ucm_adapt.compat.matrix import flag, variant

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler


class Launch(NamedTuple):
    """Flags that are read from `ServerArgs`, as the user gave them."""

    replicas: int  # --dp-size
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


def launch_from_server_args(scheduler: Scheduler) -> Launch:
    flags = scheduler.server_args
    return Launch(
        replicas=flags.dp_size,
        hosts=flags.nnodes,
        decode_context_ranks=flags.dcp_size,
        disaggregation_mode=flags.disaggregation_mode,
        kv_events_config=flags.kv_events_config,
        has_metrics=flags.enable_metrics,
        served_model_name=flags.served_model_name,
        forward_hooks=flags.forward_hooks,
        kt_weight_path=flags.kt_weight_path,
        elastic_ep_backend=flags.elastic_ep_backend,
        load_format=flags.load_format,
    )


def launch_from_arg_groups(scheduler: Scheduler) -> Launch:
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
        replicas=parallel.dp_size,
        hosts=parallel.nnodes,
        decode_context_ranks=parallel.dcp_size,
        disaggregation_mode=disaggregation.disaggregation_mode,
        kv_events_config=observing.kv_events_config,
        has_metrics=observing.enable_metrics,
        served_model_name=serving.served_model_name,
        forward_hooks=observing.forward_hooks,
        kt_weight_path=experts.kt_weight_path,
        elastic_ep_backend=experts.elastic_ep_backend,
        load_format=model.load_format,
    )


class Resolved(NamedTuple):
    """Flags that SGLang may change or fill in, with the values that it has settled on.

    In newer releases `ServerArgs` keeps what the user typed, so these come from `runtime_context`.
    """

    has_hicache: bool
    storage_backend: str | None
    extra_config: str | None
    offloads_decoded_pages: bool
    device: str
    kv_cache_dtype: str
    pipeline_ranks: int
    prefill_context_ranks: int
    attention_ranks: int  # the tensor-parallel ranks that serve the same requests
    decode_context_ranks: int = 1
    transfer_backend: str | None = None  # how KV gets from a prefill server to a decode server


def resolved_from_server_args() -> Resolved:
    from sglang.srt.server_args import ServerArgs

    memory: ServerArgs = runtime_context.get_memory()
    disaggregation: ServerArgs = runtime_context.get_disagg()
    device: ServerArgs = runtime_context.get_device()
    model: ServerArgs = runtime_context.get_model()
    parallel: ServerArgs = runtime_context.get_parallel()
    return Resolved(
        has_hicache=memory.enable_hierarchical_cache,
        storage_backend=memory.hicache_storage_backend,
        extra_config=memory.hicache_storage_backend_extra_config,
        offloads_decoded_pages=disaggregation.disaggregation_decode_enable_offload_kvcache,
        device=device.device,
        kv_cache_dtype=model.kv_cache_dtype,
        pipeline_ranks=parallel.pp_size,
        prefill_context_ranks=parallel.attn_cp_size,
        attention_ranks=runtime_context.get_parallel().attn_tp_size,
        decode_context_ranks=runtime_context.get_parallel().attn_dcp_size,
        transfer_backend=disaggregation.disaggregation_transfer_backend,
    )


def resolved_from_arg_groups() -> Resolved:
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
        has_hicache=memory.enable_hierarchical_cache,
        storage_backend=memory.hicache_storage_backend,
        extra_config=memory.hicache_storage_backend_extra_config,
        offloads_decoded_pages=disaggregation.disaggregation_decode_enable_offload_kvcache,
        device=device.device,
        kv_cache_dtype=model.kv_cache_dtype,
        pipeline_ranks=parallel.pp_size,
        prefill_context_ranks=parallel.attn_cp_size,
        attention_ranks=parallel.attn_tp_size,
        decode_context_ranks=parallel.dcp_size,
        transfer_backend=disaggregation.disaggregation_transfer_backend,
    )


class Features(NamedTuple):
    """Resolved flags that decide which cache SGLang builds, and what requests may ask for."""

    no_radix_cache: bool
    lmcache: bool
    flexkv: bool
    tree: str | None  # --radix-cache-backend
    diffusion: str | None  # --dllm-algorithm
    deterministic: bool
    multi_item_scoring: bool
    routed_experts: bool
    indexer_topk: bool
    hidden_states: str | None


def features_from_server_args() -> Features:
    from sglang.srt.server_args import ServerArgs

    memory: ServerArgs = runtime_context.get_memory()
    groups: Any = runtime_context.get_exec()
    diffusion: ServerArgs = groups.dllm
    determinism: ServerArgs = groups.deterministic
    feature_flags: ServerArgs = groups.features
    return Features(
        no_radix_cache=memory.disable_radix_cache,
        lmcache=memory.enable_lmcache,
        flexkv=memory.enable_flexkv,
        tree=memory.radix_cache_backend,
        diffusion=diffusion.dllm_algorithm,
        deterministic=determinism.enable_deterministic_inference,
        multi_item_scoring=feature_flags.enable_mis,
        routed_experts=feature_flags.enable_return_routed_experts,
        indexer_topk=feature_flags.enable_return_indexer_topk,
        hidden_states=feature_flags.return_hidden_states_mode,
    )


def features_from_arg_groups() -> Features:
    from sglang.srt.arg_groups.fields.exec_ import ExecDeterministic, ExecDllm, ExecFeatures
    from sglang.srt.arg_groups.fields.memory import Memory

    memory: Memory = runtime_context.get_memory()
    groups: Any = runtime_context.get_exec()
    diffusion: ExecDllm = groups.dllm
    determinism: ExecDeterministic = groups.deterministic
    feature_flags: ExecFeatures = groups.features
    return Features(
        no_radix_cache=memory.disable_radix_cache,
        lmcache=memory.enable_lmcache,
        flexkv=memory.enable_flexkv,
        tree=memory.radix_cache_backend,
        diffusion=diffusion.dllm_algorithm,
        deterministic=determinism.enable_deterministic_inference,
        multi_item_scoring=feature_flags.enable_mis,
        routed_experts=feature_flags.enable_return_routed_experts,
        indexer_topk=feature_flags.enable_return_indexer_topk,
        hidden_states=feature_flags.return_hidden_states_mode,
    )


def buffer_only_from_server_args() -> bool:
    if not flag("sglang", "has_host_memory_mode"):
        return False
    from sglang.srt.server_args import ServerArgs

    memory: ServerArgs = runtime_context.get_memory()
    return bool(memory.hicache_host_memory_mode == "buffer_only")


def buffer_only_from_arg_groups() -> bool:
    from sglang.srt.arg_groups.fields.memory import Memory

    memory: Memory = runtime_context.get_memory()
    return bool(memory.hicache_host_memory_mode == "buffer_only")


def shards_pools() -> bool:
    if not flag("sglang", "has_enable_kv_cache_sharding"):
        return False
    from sglang.srt.arg_groups.fields.parallel import Parallel

    parallel: Parallel = runtime_context.get_parallel()
    return bool(parallel.enable_kv_cache_sharding)


def loops_layers(scheduler: Scheduler) -> bool:
    if not flag("sglang", "has_training_free_loop"):
        return False
    from sglang.srt.arg_groups.fields.model import Model

    flags: Any = scheduler.server_args
    model: Model = flags
    return bool(model.training_free_loop)


def uses_paged_experts() -> bool:
    if not flag("sglang", "has_enable_paged_experts"):
        return False
    from sglang.srt.arg_groups.fields.exec_ import ExecMoe

    groups: Any = runtime_context.get_exec()
    experts: ExecMoe = groups.moe
    return bool(experts.enable_paged_experts)


def has_unpatched_tokenizers() -> bool:
    """Whether the launch has several tokenizer workers, and they do not apply our patches."""
    if flag("sglang", "tokenizer_workers_load_plugins"):
        return False
    flags: Any = runtime_context.get_serving()
    return bool(flags.tokenizer_worker_num > 1)


launch_of = variant("sglang", launch_from_server_args, launch_from_arg_groups)
resolved = variant("sglang", resolved_from_server_args, resolved_from_arg_groups)
features = variant("sglang", features_from_server_args, features_from_arg_groups)
# Whether the host pool only passes pages on to storage, and keeps none.
only_buffers = variant("sglang", buffer_only_from_server_args, buffer_only_from_arg_groups)
