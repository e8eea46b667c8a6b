"""The command lines with which the trial starts each engine: small, offline and on loopback."""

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

_CONTEXT_TOKENS = 1024
_MAX_REQUESTS = 4
_DEVICE_BYTES = 4 * GIB
_HOST_KV_BYTES = 64 << 20
_OFFLINE = {
    "ENABLE_UCM_PATCH": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # A health check that generates a token would be counted as another client's request.
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    # Without these variables, an engine connects to a public address to learn its own.
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "*"),
}
# These variables belong to the user's own server, which may be running.
_NOT_INHERITED = (
    "VLLM_API_KEY",
    "VLLM_PORT",
    "PROMETHEUS_MULTIPROC_DIR",
    "UNIFIEDCACHE_CONFIG_FILE",
)


class Launch(NamedTuple):
    """A server's Python module and its flags."""

    module: str
    flags: tuple[object, ...]
    # The further flags that turn on ucm-adapt.
    cache_flags: tuple[object, ...]
    # Some models keep their recurrent state only at the end of a request. Then the same prompt
    # cannot hit again, and only a prompt that continues it can.
    needs_longer_prompt: bool = False


class Engine(NamedTuple):
    """How the trial launches one engine."""

    # Builds the launch from the model's kind, its directory, our settings, and the accelerator,
    # which is None on a CPU.
    launch: Callable[[str, Path, Mapping[str, object], Accelerator | None], Launch]
    # Returns the kind of hybrid model that the engine can run on that accelerator.
    hybrid: Callable[[Accelerator | None], str]


def environment() -> dict[str, str]:
    """Returns the environment variables of a trial's server."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    return inherited | _OFFLINE


def _vllm(
    kind: str, model: Path, settings: Mapping[str, object], device: Accelerator | None
) -> Launch:
    # On a GPU the limit is given as a share, because a size in bytes would turn off vLLM's
    # extensible KV cache.
    memory_flags = (
        ("--gpu-memory-utilization", round(min(_DEVICE_BYTES / device.memory_bytes, 0.8), 3))
        if device
        else ("--kv-cache-memory-bytes", _HOST_KV_BYTES)
    )
    flags = (
        *("serve", model, "--block-size", BLOCK_TOKENS, "--enable-prefix-caching", *memory_flags),
        *("--max-model-len", _CONTEXT_TOKENS, "--max-num-seqs", _MAX_REQUESTS),
        *(
            "--max-num-batched-tokens",
            2 * _CONTEXT_TOKENS,
            "--enforce-eager",
            "--shutdown-timeout",
            20,
        ),
    )
    connector = {
        "kv_connector": "UCMConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {**settings, "cache_buffer_capacity_gb": 0.125},
    }
    cache_flags = ("--kv-transfer-config", json.dumps(connector))
    return Launch("vllm.entrypoints.cli.main", flags, cache_flags)


def _vllm_hybrid(device: Accelerator | None) -> str:
    """Chooses Qwen3.5, unless this release can load it only together with its vision tower.

    vLLM's model registry is read as text, so that the doctor's process does not import vLLM.
    """
    spec = importlib.util.find_spec("vllm")
    for package in (spec and spec.submodule_search_locations) or ():
        registry = Path(package, "model_executor", "models", "registry.py")
        if registry.is_file() and b'"Qwen3_5ForCausalLM"' not in registry.read_bytes():
            return "short-convolution"
    return "gated-delta"


def _sglang(
    kind: str, model: Path, settings: Mapping[str, object], device: Accelerator | None
) -> Launch:
    # SGLang keeps this model's states only with pages of one token.
    needs_one_token_pages = kind == "short-convolution"
    flags: tuple[object, ...] = (
        *("--model-path", model, "--page-size", 1 if needs_one_token_pages else BLOCK_TOKENS),
        *("--context-length", _CONTEXT_TOKENS, "--max-running-requests", _MAX_REQUESTS),
        *("--max-total-tokens", 8 * _CONTEXT_TOKENS, "--max-mamba-cache-size", 32),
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
    return Launch("sglang.launch_server", flags, cache_flags, needs_one_token_pages)


def _sglang_hybrid(device: Accelerator | None) -> str:
    """Chooses Qwen3.5, except on a CPU, where SGLang's wheel lacks the gated-delta kernels."""
    return "gated-delta" if device else "short-convolution"


ENGINES = {"vllm": Engine(_vllm, _vllm_hybrid), "sglang": Engine(_sglang, _sglang_hybrid)}
