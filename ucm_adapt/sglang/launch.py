"""The flags that we read. Newer releases build `ServerArgs` out of groups, at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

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


def lists_flags(scheduler: Scheduler) -> Launch:
    flags = scheduler.server_args
    return Launch(
        *(flags.dp_size, flags.nnodes, flags.dcp_size, flags.disaggregation_mode),
        *(flags.kv_events_config, flags.enable_metrics, flags.served_model_name),
        *(flags.forward_hooks, flags.kt_weight_path, flags.elastic_ep_backend),
    )


def groups_flags(scheduler: Scheduler) -> Launch:
    from sglang.srt.arg_groups.fields.disagg import Disagg
    from sglang.srt.arg_groups.fields.exec_ import ExecMoe
    from sglang.srt.arg_groups.fields.observability import Observability
    from sglang.srt.arg_groups.fields.parallel import Parallel
    from sglang.srt.arg_groups.fields.serving import Serving

    flags: Any = scheduler.server_args
    parallel: Parallel = flags
    disaggregation: Disagg = flags
    observing: Observability = flags
    serving: Serving = flags
    experts: ExecMoe = flags
    return Launch(
        *(parallel.dp_size, parallel.nnodes, parallel.dcp_size, disaggregation.disaggregation_mode),
        *(observing.kv_events_config, observing.enable_metrics, serving.served_model_name),
        *(observing.forward_hooks, experts.kt_weight_path, experts.elastic_ep_backend),
    )


def runs_layers_once(scheduler: Scheduler) -> bool:
    return False


def may_loop_layers(scheduler: Scheduler) -> bool:
    from sglang.srt.arg_groups.fields.model import Model

    flags: Any = scheduler.server_args
    model: Model = flags
    return bool(model.training_free_loop)


launch_of = variant("sglang", lists_flags, groups_flags)
loops_layers = variant("sglang", runs_layers_once, may_loop_layers)
