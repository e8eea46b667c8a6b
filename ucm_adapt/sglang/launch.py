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


def lists_flags(scheduler: Scheduler) -> Launch:
    flags = scheduler.server_args
    return Launch(
        *(flags.dp_size, flags.nnodes, flags.dcp_size, flags.disaggregation_mode),
        *(flags.kv_events_config, flags.enable_metrics, flags.served_model_name),
    )


def groups_flags(scheduler: Scheduler) -> Launch:
    from sglang.srt.arg_groups.fields.disagg import Disagg
    from sglang.srt.arg_groups.fields.observability import Observability
    from sglang.srt.arg_groups.fields.parallel import Parallel
    from sglang.srt.arg_groups.fields.serving import Serving

    flags: Any = scheduler.server_args
    parallel: Parallel = flags
    disaggregation: Disagg = flags
    observing: Observability = flags
    serving: Serving = flags
    return Launch(
        *(parallel.dp_size, parallel.nnodes, parallel.dcp_size, disaggregation.disaggregation_mode),
        *(observing.kv_events_config, observing.enable_metrics, serving.served_model_name),
    )


launch_of = variant("sglang", lists_flags, groups_flags)
