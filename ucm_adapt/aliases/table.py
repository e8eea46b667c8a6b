"""Every released path and name that has changed, and what it is today.

Paths are below `ucm_adapt`. When you move or rename something that has been released, add it here,
and update the entries that point to it. docs/api.md says which names are public.
"""

# A module's old path, and its path today.
MODULES: dict[str, str] = {
    "bench": "tools.bench",
    "bench.mount": "tools.bench.mount",
    "bench.progress": "tools.output.progress",
    "bench.raw": "tools.bench.raw",
    "bench.report": "tools.bench.report",
    "bench.workload": "tools.bench.workload",
    "binding": "cpu_binding",
    "binding.cpu_list": "cpu_binding.cpu_list",
    "binding.gpus": "cpu_binding.gpus",
    "binding.plan": "cpu_binding.plan",
    "binding.process": "cpu_binding.process",
    "binding.topology": "cpu_binding.topology",
    "check.access": "check.resolve.types.access",
    "check.agreement": "check.rules.matrix",
    "check.annotations": "check.resolve.types.annotations",
    "check.audit": "check.rules.uses",
    "check.callers": "check.resolve.types.callers",
    "check.changes": "check.diff.changes",
    "check.constructors": "check.resolve.names.constructors",
    "check.definitions": "check.resolve.names.definitions",
    "check.environment": "check.source.environment",
    "check.evaluator": "check.resolve.types.evaluator",
    "check.grafts": "check.rules.plugins.monkey_patches",
    "check.guards": "check.rules.plugins.guards",
    "check.inference": "check.resolve.types.inference",
    "check.outline": "check.source.outline",
    "check.patches": "check.rules.patches",
    "check.patterns": "check.resolve.types.patterns",
    "check.probe": "check.source.locate",
    "check.program": "check.resolve.names.program",
    "check.render": "check.report.render",
    "check.search": "check.resolve.names.search",
    "check.signatures": "check.resolve.names.signatures",
    "check.sources": "check.source.files",
    "check.subclasses": "check.rules.subclasses",
    "check.subjects": "check.projects",
    "check.syntax": "check.source.syntax",
    "check.targets": "check.source.targets",
    "check.values": "check.resolve.types.values",
    "check.walker": "check.rules.walk.walker",
    "check.wheels": "check.source.wheels",
    "engine": "model",
    "engine.callers": "call_stack",
    "engine.configs": "model.configs",
    "engine.weights": "model.fingerprint",
    "metrics.tally": "metrics.accumulator",
    "replay": "tools.replay",
    "replay.curves": "tools.replay.curves",
    "replay.plot": "tools.replay.plot",
    "replay.reader": "tools.replay.reader",
    "sglang.admission": "sglang.scheduler.admission",
    "sglang.launch": "sglang.runtime.launch",
    "sglang.live": "sglang.events",
    "sglang.pages": "sglang.storage.pages",
    "sglang.pools": "sglang.runtime.pools",
    "sglang.ranks": "sglang.runtime.ranks",
    "sglang.request_keys": "sglang.scheduler.request_keys",
    "sglang.settings": "sglang.storage.settings",
    "sglang.sharing": "sglang.scheduler.bypass_guard",
    "sglang.support": "sglang.startup.support",
    "store.config": "config",
    "store.config.document": "config.document",
    "store.config.environment": "config.environment",
    "store.config.keys": "config.schema",
    "store.config.resolve": "config.resolve",
    "store.config.settings": "config.settings",
    "store.config.sparse": "config.sparse",
    "store.config.values": "config.values",
    "store.lessons": "store.policy_state",
    "upkeep": "tools.store",
    "upkeep.explain": "tools.store.explain",
    "upkeep.listing": "tools.store.listing",
    "upkeep.prune": "tools.store.prune",
    "upkeep.scrub": "tools.store.scrub",
    "upkeep.tree": "tools.store.tree",
    "upkeep.units": "tools.output.units",
    "verify": "tools.verify",
    "verify.answers": "tools.verify.answers",
    "verify.client": "tools.verify.client",
    "verify.report": "tools.verify.report",
    "verify.trial": "tools.verify.verification",
    "vllm.adapter_keys": "vllm.planner.lora_keys",
    "vllm.callers": "call_stack",
    "vllm.engine_cache": "vllm.scheduler.block_pool",
    "vllm.groups": "vllm.planner.groups",
    "vllm.halves": "vllm.events",
    "vllm.handoff": "vllm.planner.handoff",
    "vllm.launch": "vllm.planner.options",
    "vllm.layered": "vllm.transfer.layerwise",
    "vllm.layout": "vllm.transfer.layout",
    "vllm.loads": "vllm.planner.load.loads",
    "vllm.lora": "vllm.worker.lora",
    "vllm.pace": "vllm.planner.save.save_schedule",
    "vllm.params": "params",
    "vllm.parked": "vllm.scheduler.remote_kv_waits",
    "vllm.pool": "vllm.planner.pool",
    "vllm.prefetches": "vllm.planner.load.prefetches",
    "vllm.request": "vllm.planner.request_state",
    "vllm.residents": "vllm.planner.search.memory_index",
    "vllm.saves": "vllm.planner.save.saves",
    "vllm.search": "vllm.planner.search.prefix_lookup",
    "vllm.shares": "vllm.transfer.shards",
    "vllm.sparse.room": "vllm.sparse.memory",
    "vllm.specs": "vllm.layers.specs",
    "vllm.stats": "vllm.metrics",
    "vllm.support": "vllm.startup.support",
    "vllm.tensors": "vllm.worker.tensors",
    "vllm.tracing": "vllm.scheduler.tracing",
    "vllm.transfers": "vllm.transfer.transfers",
    "vllm.unverified": "vllm.planner.load.layerwise_guard",
    "vllm.weights": "vllm.worker.weights",
    "vllm.wire": "vllm.metadata",
}

# By a module's old path: each old name in it, and today's name. That is written `module:name` if
# the name is now in another module.
NAMES: dict[str, dict[str, str]] = {
    "bench.mount": {"WORKS": "OPERATIONS"},
    "check.access": {"lacking": "lacking_kind"},
    "check.agreement": {"match_matrix": "check_matrix"},
    "check.annotations": {"described": "value_of_annotation", "unquoted": "parse_quoted"},
    "check.audit": {"Audit": "UseChecker"},
    "check.evaluator": {"Known": "check.resolve.types.frame:TypeMap"},
    "check.grafts": {"Grafts": "MonkeyPatches", "find_grafts": "find_monkey_patches"},
    "check.guards": {"survived_by": "handled_by"},
    "check.probe": {"probe": "locate"},
    "check.program": {"Foreign": "External", "Referent": "Resolution"},
    "check.search": {"Site": "CallSite"},
    "check.subjects": {"Part": "Component", "Subject": "Project"},
    "check.syntax": {
        "dotted": "dotted_name",
        "meaning": "normalize",
        "operands": "child_expressions",
        "string": "string_value",
    },
    "check.values": {
        "Collection": "CollectionValue",
        "Either": "UnionValue",
        "Method": "BoundMethod",
        "PLAIN": "OBJECT",
        "Row": "TupleValue",
        "Table": "MappingValue",
        "declared_by": "mark_origin",
        "either": "union",
        "options": "union_items",
    },
    "engine.weights": {
        "SAMPLES": "model.samples:SAMPLES",
        "fingerprint": "fingerprint_model",
        "whole": "digest_tensor",
    },
    "metrics": {"Figures": "Snapshot", "Tally": "Metrics"},
    "metrics.tally": {"Figures": "Snapshot", "Tally": "Metrics"},
    "sglang.admission": {
        "counts_prefix": "local_hit_from_prefix_len",
        "lists_prefix": "local_hit_from_prefix_indices",
    },
    "sglang.backend": {
        "reports_every_hit": "result_with_every_hit",
        "reports_longest_hit": "result_with_longest_hit",
    },
    "sglang.launch": {
        "groups_flags": "launch_from_arg_groups",
        "lists_flags": "launch_from_server_args",
        "may_loop_layers": "loops_layers",
        "runs_layers_once": "aliases.constants:returns_false",
    },
    "sglang.live": {"backends": "_backends"},
    "sglang.namespace": {
        "fingerprint": "sglang.namespace.fingerprint:fingerprint_rank",
        "rank_fields": "sglang.namespace.fields:rank_fields",
        "server_fields": "sglang.namespace.fields:server_fields",
    },
    "sglang.pools": {
        "has_a_pool_package": "entries_from_pool_package",
        "has_one_format": "aliases.constants:returns_none",
        "has_one_pool_module": "entries_from_pool_module",
        "tags_its_format": "_format",
    },
    "sglang.sharing": {"Sharing": "BypassGuard"},
    "sglang.startup": {"Rank": "sglang.startup.rank:Rank"},
    "sglang.support": {
        "hashes_salts": "aliases.constants:returns_true",
        "hashes_tokens_alone": "aliases.constants:returns_false",
        "keeps_host_pages": "aliases.constants:returns_false",
        "launch_warnings": "sglang.startup.launch_warnings:launch_warnings",
        "may_only_buffer": "_only_buffers",
        "replicates_latents": "replicated_if_mla",
        "says_what_is_replicated": "replicated_as_declared",
    },
    "sparse.step": {
        "Due": "RetrievalRequest",
        "Progress": "RequestState",
        "Retrieval": "RetrievalBatch",
    },
    "store.config": {
        "HealthConfig": "store.options:HealthConfig",
        "StoreConfig": "store.options:StoreConfig",
    },
    "store.config.keys": {"Inert": "Unsupported"},
    "store.config.settings": {
        "CACHE_POLICIES": "store.options:CACHE_POLICIES",
        "CUDA_COPIES": "store.options:CUDA_COPIES",
        "GIB": "sizes:GIB",
        "HealthConfig": "store.options:HealthConfig",
        "MOST_HOURS": "store.options:MAX_HOURS",
        "PIPELINES": "store.options:PIPELINES",
    },
    "store.host_memory": {"DEFAULT_MOST": "DEFAULT_MAX_BYTES"},
    "store.lessons": {"Keeper": "PolicyStateFile"},
    "store.mooncake.agent": {"FAREWELL_S": "SHUTDOWN_TIMEOUT_S", "LIFELINE": "CONTROL"},
    "store.mounts": {
        "TOP": "store.names:TOP",
        "collect_marks": "store.markers:collect_markers",
        "leave_marks": "store.markers:write_markers",
    },
    "store.names": {"LESSONS": "POLICY_STATE"},
    "upkeep.prune": {"Pruning": "PruneReport", "Share": "NamespaceTotals"},
    "upkeep.scrub": {"Scrub": "ScrubReport"},
    "upkeep.tree": {"Space": "StoredNamespace"},
    "verify.answers": {"Choice": "GeneratedToken"},
    "verify.trial": {"Trial": "Verification"},
    "vllm.adapter_keys": {"AdapterKeys": "LoraKeys"},
    "vllm.engine_cache": {"EnginePool": "VllmBlockPool"},
    "vllm.groups": {"Keeps": "GroupKind"},
    "vllm.halves": {"schedulers": "_schedulers", "workers": "_workers"},
    "vllm.handoff": {"Promise": "ProducerState", "Wait": "ConsumerState"},
    "vllm.launch": {"Launch": "PlannerOptions"},
    "vllm.layered": {"LayeredPass": "LayerwisePass", "Piece": "vllm.transfer.tasks:LoadTask"},
    "vllm.loads": {"QUICK_LOOKUP_S": "vllm.planner.load.lookups:QUICK_LOOKUP_S"},
    "vllm.messages": {"AdapterKey": "LoraKey", "Run": "BlockRun"},
    "vllm.namespace": {
        "image_settings": "vllm.namespace.fields:image_settings",
        "namespace_of": "vllm.namespace.fields:namespace_of",
    },
    "vllm.pace": {"Pace": "SaveSchedule"},
    "vllm.parked": {"Parked": "RemoteKVWaits"},
    "vllm.planner": {
        "GENERATED_TOKENS_PER_SAVE": "vllm.planner.save.save_schedule:GENERATED_TOKENS_PER_SAVE",
        "Launch": "vllm.planner.options:PlannerOptions",
        "Offer": "vllm.planner.planner:Match",
        "PREFETCH_AHEAD": "vllm.planner.load.prefetches:PREFETCH_AHEAD",
        "Planner": "vllm.planner.planner:Planner",
    },
    "vllm.pool": {"NO_BLOCK": "NULL_BLOCK", "Pool": "BlockPool"},
    "vllm.request": {
        "Adapter": "vllm.planner.inputs:LoraAdapter",
        "Hold": "PinnedBlocks",
        "Tracked": "RequestState",
    },
    "vllm.residents": {"Residents": "MemoryIndex"},
    "vllm.saves": {"PATIENCE_S": "CANCEL_AFTER_S"},
    "vllm.scheduler": {"SchedulerSide": "vllm.scheduler.side:SchedulerSide"},
    "vllm.search": {"Search": "PrefixLookup", "Shelves": "vllm.planner.search.tiers:Tiers"},
    "vllm.shares": {"Share": "Shard", "Shares": "ShardedStore"},
    "vllm.sparse": {
        "pools": "vllm.sparse.events:_block_pools",
        "workers": "vllm.sparse.events:_workers",
    },
    "vllm.sparse.connector": {"SparseSide": "SparseAttention"},
    "vllm.sparse.room": {
        "may_take_all_memory": "resolved_utilization",
        "require": "require_summaries_fit",
        "shortage": "out_of_memory_error",
        "takes_a_set_share": "configured_utilization",
    },
    "vllm.sparse.scheduler": {"Turn": "vllm.sparse.messages:ScheduledRequest"},
    "vllm.sparse.support": {
        "may_cascade": "cascades",
        "never_cascades": "aliases.constants:returns_false",
    },
    "vllm.specs": {"is_state": "vllm.layers.pages:is_state", "page": "vllm.layers.pages:page"},
    "vllm.support": {
        "drafts_keep_states": "aliases.constants:returns_false",
        "drafts_misplace_states": "aliases.constants:returns_true",
        "fails_only_blocks": "aliases.constants:returns_false",
        "fails_requests": "aliases.constants:returns_true",
        "keeps_whole_states": "aliases.constants:returns_false",
        "loads_all_scales": "aliases.constants:returns_false",
        "may_calculate_scales": "_calculates_scales",
        "may_load": "vllm.scheduler.bypass:_accepts_hits",
        "may_replay_states": "_replays_states",
        "reads_unless_hit_limited": "vllm.scheduler.bypass:hits_allowed_by_hit_limit",
        "reads_unless_skipping": "vllm.scheduler.bypass:hits_allowed_by_skip_flag",
        "uncovered_input": "vllm.scheduler.bypass:uncovered_input",
    },
    "vllm.unverified": {"Unverified": "LayerwiseGuard"},
    "vllm.weights": {"SAMPLES": "model.samples:SAMPLES"},
    "vllm.wire": {"PlanEnvelope": "UCMConnectorMetadata", "ReportEnvelope": "UCMWorkerMetadata"},
    "vllm.worker": {"WorkerSide": "vllm.worker.side:WorkerSide"},
}

# By today's module and class: the old and the new name of each attribute or method. A new name
# with a dot is an attribute of an attribute.
MEMBERS: dict[str, dict[str, dict[str, str]]] = {
    "check.projects": {
        "Project": {"parts": "components"},
    },
    "check.resolve.names.definitions": {
        "Function": {"is_accessory": "is_overload_or_accessor"},
    },
    "check.resolve.names.program": {
        "Program": {
            "follow": "follow_import",
            "denote": "resolve_expression",
            "ancestry": "mro",
            "classes": "mro_classes",
            "is_record": "is_dataclass_like",
        },
    },
    "check.resolve.names.search": {
        "Search": {"calls_beside_type_of": "calls_near_type_annotation"},
    },
    "check.resolve.types.callers": {
        "Callers": {"refused": "rejected_call"},
    },
    "check.resolve.types.evaluator": {
        "Evaluator": {
            "narrowed": "narrow",
            "instances": "narrow_to_classes",
            "special": "special_method_result",
        },
    },
    "check.resolve.types.observer": {
        "Usage": {"PROBED": "FEATURE_TEST"},
    },
    "check.resolve.types.values": {
        "UnionValue": {"options": "items"},
    },
    "check.rules.plugins.monkey_patches": {
        "MonkeyPatches": {"donors": "mixin_sources", "cover": "may_set"},
    },
    "check.rules.uses": {
        "UseChecker": {
            "probed": "tested_attributes",
            "excuse": "if_guarded",
            "parameter_of": "require_parameter",
            "same_type": "check_annotation",
            "not_bypassed": "check_not_alias",
        },
    },
    "config.schema": {
        "Unsupported": {"as_built": "harmless_value"},
    },
    "cpu_binding.plan": {
        "Claim": {"reach": "eligible_cpus"},
    },
    "params": {
        "Params": {"hands_over": "do_remote_decode"},
    },
    "sglang.backend": {
        "UnifiedCacheStore": {"sharing": "bypass_guard"},
    },
    "sglang.scheduler.bypass_guard": {
        "BypassGuard": {"end": "weights_changed"},
    },
    "sglang.storage.pages": {
        "Pages": {"find": "lookup", "drop": "count_dropped", "take_figures": "take_snapshot"},
        "Pool": {"rows": "page_size"},
    },
    "sparse.step": {
        "RetrievalBatch": {"absent": "padding"},
        "RetrievalRequest": {"progress": "state"},
    },
    "store.options": {
        "StoreConfig": {
            "caches": "has_memory_tier",
            "learns": "uses_learned_policy",
            "lessons_root": "policy_state_root",
        },
    },
    "store.policy_state": {
        "PolicyStateFile": {"begin": "start"},
    },
    "tools.bench.report": {
        "Timing": {"work": "operation"},
    },
    "tools.store.tree": {
        "Tree": {"spaces": "namespaces"},
    },
    "tools.verify.answers": {
        "GeneratedToken": {"score": "logprob", "rivals": "top_logprobs"},
    },
    "vllm.messages": {
        "Report": {"figures": "metrics"},
    },
    "vllm.metadata": {
        "Handshake": {"hookless": "layer_without_hook", "marks": "markers"},
        "UCMConnectorMetadata": {"turns": "sparse_requests"},
    },
    "vllm.planner.groups": {
        "Group": {"keeps": "kind", "skipped": "skipped_tokens", "needed": "needed_blocks"},
        "GroupKind": {"ALL": "FULL_ATTENTION", "WINDOW": "SLIDING_WINDOW", "STATE": "RECURRENT"},
        "Groups": {
            "lasting": "full_attention",
            "fleeting": "windowed",
            "states": "recurrent",
            "unit": "hash_block_size",
            "span": "alignment",
            "is_plain": "is_single_full_attention",
        },
    },
    "vllm.planner.handoff": {
        "ConsumerState": {"is_due": "should_look_again"},
        "ProducerState": {"reach": "longest_hit"},
    },
    "vllm.planner.inputs": {
        "Inputs": {"exact": "save_limit"},
    },
    "vllm.planner.load.layerwise_guard": {
        "LayerwiseGuard": {"hold_up": "must_wait", "disown": "evict_blocks"},
    },
    "vllm.planner.lora_keys": {
        "LoraKeys": {
            "ask": "request_digest",
            "take_asks": "take_digest_requests",
            "engine_cache_was_reset": "on_prefix_cache_reset",
        },
    },
    "vllm.planner.options": {
        "PlannerOptions": {"engine_shares_blocks": "has_prefix_cache"},
    },
    "vllm.planner.planner": {
        "Match": {"junction": "shared_prefix_boundary"},
        "Planner": {
            "tally": "metrics",
            "unverified": "layerwise_guard",
            "watched": "active_requests",
            "weights_in_doubt": "_must_recheck_weights",
            "has_saved_local_hits": "has_used_local_hits",
            "adapters": "lora_keys",
            "arrive": "add_request",
            "offer": "match",
            "place": "on_allocated",
            "load": "start_load",
            "run": "on_scheduled",
            "preempt": "on_preempted",
            "finish": "on_finished",
            "plan": "build_plan",
            "absorb": "apply_report",
        },
    },
    "vllm.planner.load.prefetches": {
        "Prefetches": {"queue": "add", "skip": "skip_in_this_step", "drop": "remove"},
    },
    "vllm.planner.search.prefix_lookup": {
        "PrefixLookup": {
            "reach": "full_attention_hit",
            "stored": "stored_blocks",
            "in_memory": "blocks_in_memory",
            "missed": "first_missing",
            "problem": "error",
            "slowest": "slowest_round_s",
            "asked_of_memory": "memory_lookups",
            "found_in_memory": "memory_hits",
            "tries_memory": "uses_memory",
            "finish": "poll",
        },
    },
    "vllm.planner.request_state": {
        "RequestState": {
            "may_load": "lookup.may_load",
            "saved": "save.next_block",
            "adapter": "lora_key",
            "search": "lookup.current",
            "searching": "lookup.is_pending",
            "rechecked": "lookup.retried_miss",
            "local_tokens": "local_hit",
            "last_load": "load.latest",
            "leader": "load.leader",
            "load_failed": "load.has_failed",
            "prefill": "prefill_tokens",
            "holds": "save.pinned",
            "may_save": "save.may_save",
            "promise": "save.producer",
            "wait": "lookup.consumer",
            "run": "block_run",
        },
    },
    "vllm.planner.save.save_schedule": {
        "SaveSchedule": {"watched": "active_requests", "step": "on_step", "finish": "on_finished"},
    },
    "vllm.planner.save.saves": {
        "Saves": {
            "dropped": "dropped_blocks",
            "failing": "is_failing",
            "busy": "has_pending",
            "holds_spare_blocks": "pins_unused_blocks",
            "saved_lately": "was_saved_recently",
            "hold": "pin",
            "let_go": "unpin_unsaved",
            "copied": "on_copied",
            "finished": "on_written",
            "make_room": "cancel_slow",
        },
    },
    "vllm.planner.search.tiers": {
        "Tiers": {"residents": "memory_index"},
    },
    "vllm.scheduler.remote_kv_waits": {
        "RemoteKVWaits": {
            "loading": "has_pending_loads",
            "end_loads": "on_loads_ended",
            "start_over": "restart_all",
        },
    },
    "vllm.scheduler.side": {
        "SchedulerSide": {
            "parked": "_remote_kv_waits",
            "tracing": "_tracing",
            "shake_hands": "on_handshake",
            "arrive": "on_new_request",
            "offer": "match",
            "place": "on_allocated",
            "plan": "build_plan",
            "absorb": "apply_report",
            "take_figures": "take_metrics",
            "finish": "on_finished",
            "reset_engine_cache": "reset_despite_saves",
            "reset_past_loads": "reset_despite_loads",
        },
    },
    "vllm.sparse.connector": {
        "SparseAttention": {
            "join_scheduler": "start_scheduler",
            "join_worker": "start_worker",
            "turns": "scheduled_requests",
        },
    },
    "vllm.sparse.scheduler": {
        "SparseScheduler": {"turns": "scheduled_requests"},
    },
    "vllm.sparse.worker": {
        "SparseWorker": {"receive": "update_requests"},
    },
    "vllm.transfer.layerwise": {
        "LayerwisePass": {"pieces": "finished_tasks", "late": "timed_out"},
    },
    "vllm.transfer.shards": {
        "Shard": {"shard": "index", "turn": "writer_index", "turns": "writers"},
        "ShardedStore": {
            "adapters": "lora_digests",
            "outdated": "outdated_namespace",
            "own": "local_runs",
            "dump": "save",
        },
    },
    "vllm.transfer.transfers": {
        "Transfers": {
            "layered": "layerwise_pass",
            "note_adapter": "on_lora_loaded",
            "note_new_weights": "on_weights_replaced",
            "let_go_of_memory": "before_sleep",
        },
    },
    "vllm.worker.side": {
        "WorkerSide": {"take_bad_blocks": "take_invalid_blocks"},
    },
}

# By today's module and function: the old and the new name of each argument. A method that was
# itself renamed is listed under its old name.
KEYWORDS: dict[str, dict[str, dict[str, str]]] = {
    "check.checker": {
        "Checker.__init__": {"subject": "project"},
    },
    "check.projects": {
        "Project.__init__": {"parts": "components"},
    },
    "check.resolve.types.evaluator": {
        "Evaluator.fork": {"facts": "narrowed"},
        "Evaluator.instances": {"kinds": "classes"},
    },
    "check.resolve.types.patterns": {
        "bind_pattern": {"here": "frame"},
    },
    "check.resolve.types.values": {
        "UnionValue.__init__": {"options": "items"},
    },
    "check.rules.matrix": {
        "check_matrix": {"subject": "project"},
    },
    "check.rules.patches": {
        "check_patch": {"audit": "context"},
    },
    "check.rules.plugins.monkey_patches": {
        "MonkeyPatches.__init__": {"donors": "mixin_sources"},
        "MonkeyPatches.cover": {"ancestry": "mro"},
    },
    "check.rules.subclasses": {
        "check_abstract_methods": {"audit": "context"},
        "check_constructor": {"audit": "context"},
        "check_override": {"audit": "context"},
    },
    "check.rules.uses": {
        "UseChecker.report": {"excuse": "suppression"},
    },
    "check.rules.walk.walker": {
        "Walker.__init__": {"audit": "context", "left_out": "skipped"},
    },
    "config.schema": {
        "Unsupported.__init__": {"as_built": "harmless_value"},
    },
    "metrics.accumulator": {
        "Metrics.merge": {"figures": "snapshot"},
    },
    "metrics.exporter": {
        "Exporter.export": {"figures": "snapshot"},
    },
    "metrics.store_meter": {
        "StoreMeter.__init__": {"tally": "metrics"},
    },
    "params": {
        "Params.__new__": {"hands_over": "do_remote_decode"},
    },
    "sglang.storage.pages": {
        "Pages.load": {"rows": "host_indices", "before": "prefix_keys"},
        "Pages.save": {"rows": "host_indices", "before": "prefix_keys"},
        "Pool.__new__": {"rows": "page_size"},
    },
    "sparse.step": {
        "RetrievalBatch.__init__": {"due": "requests"},
        "RetrievalRequest.__new__": {"progress": "state"},
    },
    "store.markers": {
        "collect_markers": {"marks": "markers"},
    },
    "store.policy_state": {
        "PolicyStateFile.__init__": {"lessons": "state"},
    },
    "tools.bench.report": {
        "Timing.__new__": {"work": "operation"},
    },
    "tools.store.tree": {
        "Tree.blocks": {"fan": "fan_out"},
        "Tree.failed_within": {"space": "namespace"},
        "Tree.visit": {"spaces": "namespaces"},
    },
    "tools.verify.answers": {
        "GeneratedToken.__new__": {"score": "logprob", "rivals": "top_logprobs"},
    },
    "tools.verify.report": {
        "Check.__new__": {"detail": "found"},
    },
    "vllm.messages": {
        "Report.__init__": {"figures": "metrics"},
    },
    "vllm.metadata": {
        "Handshake.__init__": {"hookless": "layer_without_hook", "marks": "markers"},
        "UCMConnectorMetadata.__init__": {"turns": "sparse_requests"},
    },
    "vllm.planner.groups": {
        "Group.__init__": {"keeps": "kind", "skipped": "skipped_tokens"},
    },
    "vllm.planner.handoff": {
        "ConsumerState.is_due": {"last_look": "last_lookup_started"},
    },
    "vllm.planner.inputs": {
        "Inputs.__new__": {"exact": "save_limit"},
    },
    "vllm.planner.load.layerwise_guard": {
        "LayerwiseGuard.end_step": {"bad_blocks": "invalid_blocks"},
        "LayerwiseGuard.hold_up": {"local_tokens": "local_hit"},
    },
    "vllm.planner.options": {
        "PlannerOptions.__init__": {"engine_shares_blocks": "has_prefix_cache"},
    },
    "vllm.planner.planner": {
        "Match.__new__": {"junction": "shared_prefix_boundary"},
        "Planner.__init__": {"launch": "options", "tally": "metrics"},
        "Planner.finish": {"settled": "committed"},
        "Planner.load": {"offer": "match"},
        "Planner.offer": {"local_tokens": "local_hit"},
        "Planner.run": {"settled": "committed"},
    },
    "vllm.planner.search.prefix_lookup": {
        "PrefixLookup.__init__": {"shelves": "tiers"},
        "PrefixLookup.finish": {"patience": "timeout"},
    },
    "vllm.planner.request_state": {
        "RequestState.run": {"blocks": "positions"},
    },
    "vllm.planner.save.save_schedule": {
        "SaveSchedule.finish": {"settled": "committed"},
        "SaveSchedule.step": {"settled": "committed"},
    },
    "vllm.planner.save.saves": {
        "Saves.__init__": {"tally": "metrics"},
    },
    "vllm.scheduler.side": {
        "SchedulerSide.offer": {"local_tokens": "local_hit"},
    },
    "vllm.sparse.worker": {
        "SparseWorker.receive": {"turns": "requests"},
    },
    "vllm.transfer.layerwise": {
        "LayerwisePass.__init__": {"shares": "shards", "watch_health": "check_health"},
    },
    "vllm.transfer.shards": {
        "Shard.__init__": {"shard": "index", "turn": "writer_index", "turns": "writers"},
        "ShardedStore.__init__": {"shares": "shards"},
    },
    "vllm.transfer.transfers": {
        "Transfers.__init__": {"shares": "shards"},
        "Transfers.note_adapter": {"adapter_id": "lora_id"},
    },
}
