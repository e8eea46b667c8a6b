"""How the trial starts each engine: small in memory, offline and on loopback."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ucm_adapt.sizes import GIB
from ucm_adapt.tools.doctor.devices.inventory import Accelerator

BLOCK_TOKENS = 128

_CONTEXT = 1024
_REQUESTS = 4
_DEVICE_BYTES = 4 * GIB
_HOST_KV_BYTES = 64 << 20
_OFFLINE = {
    "ENABLE_UCM_PATCH": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # it would count as another client's request
    # Without these an engine probes a public address to learn its own.
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "*"),
}
# These belong to the user's own server, which may be running.
_NOT_INHERITED = (
    "VLLM_API_KEY",
    "VLLM_PORT",
    "PROMETHEUS_MULTIPROC_DIR",
    "UNIFIEDCACHE_CONFIG_FILE",
)


class Launch(NamedTuple):
    module: str
    flags: tuple[object, ...]
    cache_flags: tuple[object, ...]  # what ucm-adapt adds to them
    # If a state is kept only where a request ends, only a prompt that goes on from there can hit.
    hits_next_turn_only: bool = False


class Engine(NamedTuple):
    # The model's kind and directory, our settings, and the device if it is not the host.
    launch: Callable[[str, Path, Mapping[str, object], Accelerator | None], Launch]
    hybrid: Callable[[Accelerator | None], str]  # the kind of hybrid that it can run there


def environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return inherited | _OFFLINE


def _vllm(
    kind: str, model: Path, settings: Mapping[str, object], device: Accelerator | None
) -> Launch:
    # A share, and not a size in bytes, which would turn off a GPU's extensible KV cache.
    memory = (
        ("--gpu-memory-utilization", round(min(_DEVICE_BYTES / device.memory, 0.8), 3))
        if device
        else ("--kv-cache-memory-bytes", _HOST_KV_BYTES)
    )
    flags = (
        *("serve", model, "--block-size", BLOCK_TOKENS, "--enable-prefix-caching", *memory),
        *("--max-model-len", _CONTEXT, "--max-num-seqs", _REQUESTS),
        *("--max-num-batched-tokens", 2 * _CONTEXT, "--enforce-eager", "--shutdown-timeout", 20),
    )
    connector = {
        "kv_connector": "UCMConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {**settings, "cache_buffer_capacity_gb": 0.125},
    }
    cache_flags = ("--kv-transfer-config", json.dumps(connector))
    return Launch("vllm.entrypoints.cli.main", flags, cache_flags)


def _vllm_hybrid(device: Accelerator | None) -> str:
    """The oldest releases have Qwen3.5 only with its vision tower."""
    spec = importlib.util.find_spec("vllm")
    for package in (spec and spec.submodule_search_locations) or ():
        registry = Path(package, "model_executor", "models", "registry.py")
        if registry.is_file() and b'"Qwen3_5ForCausalLM"' not in registry.read_bytes():
            return "short-convolution"
    return "gated-delta"


def _sglang(
    kind: str, model: Path, settings: Mapping[str, object], device: Accelerator | None
) -> Launch:
    has_small_pages = kind == "short-convolution"  # SGLang keeps its states for no others
    flags: tuple[object, ...] = (
        *("--model-path", model, "--page-size", 1 if has_small_pages else BLOCK_TOKENS),
        *("--context-length", _CONTEXT, "--max-running-requests", _REQUESTS),
        *("--max-total-tokens", 8 * _CONTEXT, "--max-mamba-cache-size", 32),
        *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
        *("--skip-server-warmup", "--enable-metrics"),
    )
    if device is None:
        flags += ("--device", "cpu", "--attention-backend", "torch_native")
        flags += ("--sampling-backend", "pytorch", "--grammar-backend", "none")
        flags += ("--disable-overlap-schedule",)
    cache_flags = (
        *("--hicache-storage-backend", "ucm", "--hicache-storage-prefetch-policy", "wait_complete"),
        *("--hicache-storage-backend-extra-config", json.dumps(settings)),
    )
    return Launch("sglang.launch_server", flags, cache_flags, has_small_pages)


def _sglang_hybrid(device: Accelerator | None) -> str:
    """On a CPU, SGLang's gated-delta layers need kernels that its wheel does not have."""
    return "gated-delta" if device else "short-convolution"


ENGINES = {"vllm": Engine(_vllm, _vllm_hybrid), "sglang": Engine(_sglang, _sglang_hybrid)}
