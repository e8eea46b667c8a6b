"""The keys of other KV caches, such as LMCache, with advice for a user who brings them along.

None of these keys is accepted, since their units and defaults differ from ours. The error for such
a key names the setting that does the same job here.
"""

from __future__ import annotations

from typing import NamedTuple


class OtherKey(NamedTuple):
    """Another product's key: whose it is, and what the user should do in its place."""

    product: str
    advice: str
    ours: str | None = None  # Our key that replaces it, so that the error can name its stage.


_PRODUCTS = {
    "lmcache": "LMCache",
    "vllm": "vLLM's own connectors",
    "hicache": "SGLang's HiCache",
    "mooncake": "Mooncake's own client",
    "flexkv": "FlexKV",
}


def _replaced_by(ours: str, how: str = "", **keys: str) -> dict[str, OtherKey]:
    """The entries for keys that our key `ours` replaces. `how` is appended to the advice."""
    return _advise(f'use "{ours}"{how}', ours, **keys)


def _advise(advice: str, ours: str | None = None, **keys: str) -> dict[str, OtherKey]:
    """The entries for keys that share one piece of advice. Each keyword lists a product's keys."""
    return {
        key: OtherKey(_PRODUCTS[product], advice, ours)
        for product, names in keys.items()
        for key in names.split()
    }


KEYS = {
    **_replaced_by(
        "storage_backends",
        lmcache="local_disk gds_path",
        vllm="shared_storage_path disk_path root_dir hf3fs_storage_path secondary_tiers",
        hicache="file_storage_path file_path_prefix storage_dir",
        mooncake="ssd_offload_path root_fs_dir storage_root_dir",
        flexkv="ssd_cache_dir remote_cache_path gds_cache_dir",
    ),
    **_replaced_by(
        "posix_capacity_gb",
        ", in GiB or with a unit",
        lmcache="max_local_disk_size",
        vllm="disk_capacity_bytes hf3fs_file_size",
        hicache="max_size min_free_space file_size",
        flexkv="ssd_cache_gb num_ssd_blocks num_remote_blocks",
    ),
    **_replaced_by(
        "cache_buffer_capacity_gb",
        ", for each worker, in GiB or with a unit",
        lmcache="max_local_cpu_size reserve_local_cpu_size l1_size_gb",
        vllm="cpu_bytes_to_use cpu_bytes_to_use_per_rank num_cpu_blocks kv_offloading_size",
        hicache="hicache_size hicache_ratio",
        flexkv="cpu_cache_gb",
    ),
    **_replaced_by(
        "store_pipeline",
        ", which names the tiers: Cache is host memory, and Posix is files",
        lmcache="local_cpu store_location retrieve_locations storage_plugins",
        vllm="spec_name spec_module_path kv_offload_backend",
        mooncake="enable_ssd_offload enable_offload",
        flexkv="enable_cpu enable_ssd enable_remote",
    ),
    **_replaced_by("store_pipeline", ", in which Compress is lossless", lmcache="remote_serde"),
    **_advise(
        'use "storage_backends" for a mount, or "master_server_address" with a "store_pipeline" '
        "that has Mooncake",
        lmcache="remote_url remote_storage_plugins",
    ),
    **_replaced_by(
        "master_server_address",
        mooncake="master_server_addr master_server master_server_entry mooncake_master_server_addr",
    ),
    **_replaced_by("metadata_server", mooncake="metadata_conn_string"),
    **_replaced_by("protocol", vllm="mooncake_protocol"),
    **_replaced_by("device_name", mooncake="rdma_devices"),
    **_replaced_by("global_segment_size_gb", mooncake="segment_size"),
    **_replaced_by("cache_policy", vllm="eviction_policy cache_policy_module_path"),
    **_replaced_by("io_direct", lmcache="use_odirect", hicache="use_direct_io"),
    **_replaced_by("io_direct", ", which means the opposite", vllm="use_page_cache"),
    **_replaced_by(
        "io_buffer_mb", lmcache="gds_buffer_size cufile_buffer_size", vllm="disk_buffer_slots"
    ),
    **_replaced_by(
        "posix_data_trans_concurrency",
        lmcache="disk_io_threads",
        vllm="n_read_threads n_write_threads threads_per_gpu hf3fs_client_numjobs",
        hicache="numjobs",
    ),
    **_replaced_by(
        "timeout_ms",
        ", in milliseconds",
        lmcache="blocking_timeout_secs",
        vllm="transfer_timeout_s",
        mooncake="transfer_timeout",
    ),
    **_replaced_by("lookup_timeout_ms", ", in milliseconds", vllm="lookup_timeout_s"),
    **_replaced_by(
        "cache_namespace", vllm="cache_prefix", hicache="extra_backend_tag", mooncake="tenant_id"
    ),
    **_replaced_by("enable_record_traces", flexkv="enable_trace"),
    **_replaced_by("trace_directory", flexkv="trace_file_path"),
    **_replaced_by(
        "chunk_tokens",
        ", which counts tokens",
        lmcache="chunk_size",
        vllm="blocks_per_chunk store_chunk_size",
    ),
    **_advise(
        "set vLLM's --block-size or SGLang's --page-size, and use \"chunk_tokens\" for the tokens "
        "in a stored object",
        hicache="page_size",
        flexkv="tokens_per_block",
    ),
    **_advise(
        "every whole block is saved, those of generated tokens too, so remove it",
        lmcache="save_decode_cache save_unfull_chunk discard_partial_chunks skip_last_n_tokens",
        vllm="offload_prompt_only store_threshold store_trigger lazy_offload",
    ),
    **_advise(
        "lookups and loads always run beside other requests, so remove it",
        lmcache="enable_async_loading",
        vllm="load_async lookup_async",
    ),
    **_advise(
        "blocks are always named by SHA-256, so remove it", lmcache="pre_caching_hash_algorithm"
    ),
    **_advise(
        "eviction needs no tuning, so remove it", hicache="eviction_ratio", flexkv="evict_ratio"
    ),
    **_advise(
        "it works only in SGLang's --hicache-storage-backend-extra-config, so remove it here",
        hicache="""prefetch_threshold prefetch_timeout_base prefetch_timeout_per_ki_token
        prefetch_timeout_max hicache_storage_pass_prefix_keys tp_lcm_size""",
    ),
    **_advise(
        "nothing here corresponds to it, so remove it",
        lmcache="""enable_blending enable_p2p enable_pd enable_controller lmcache_instance_id
        numa_mode use_gds gds_backend min_retrieve_tokens local_cpu_use_hugepages extra_config
        local_disk_path_sharding internal_api_server_enabled py_enable_gc priority_limit
        transfer_channel nixl_buffer_size nixl_buffer_device pd_buffer_size use_native""",
        vllm="max_tracker_size canonical_layout backpressure enable_cross_layers_blocks",
        hicache="enable_metadata_cache metadata_ttl",
        mooncake="""master_metrics_port check_server standalone_storage client_server_address
        preferred_segment prefer_local_alloc""",
        flexkv="enable_flexkv enable_gds server_recv_port cache_config index_accel",
    ),
}


def find(key: str) -> OtherKey | None:
    """Look a key up under any of its spellings.

    For example, `local_disk` may come as `LMCACHE_LOCAL_DISK`, `lmcache.local_disk` or
    `--local-disk`.
    """
    name = key.lower().replace("-", "_").lstrip("_")
    for prefix in ("", "lmcache.", "lmcache_", "flexkv_", "mooncake_"):
        if found := KEYS.get(name.removeprefix(prefix)):
            return found
    return None
