"""Starts the agents, which are the child processes through which a store reaches Mooncake.

Mooncake's client holds the GIL while it connects, installs signal handlers and cannot cancel a
call, so an engine's process never imports it. One agent makes the store's calls. A second holds
the memory that is lent to the cluster, so that its blocks survive when the first has to be killed.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from ucm_adapt.errors import ConfigError
from ucm_adapt.log import logger
from ucm_adapt.store import _native
from ucm_adapt.store.options import MOONCAKE_KEYS, StoreConfig

_AGENT = [sys.executable, str(Path(__file__).with_name("agent.py"))]
_CUDA_RUNTIME = "nvidia/*/lib/libcudart.so.*"
# After 60 s Mooncake reports a transfer as failed but leaves it in flight, where it could still
# write to our buffers. So the agent has to be killed before then.
_MAX_CALL_S = 50


def require_package() -> None:
    """Raise `ConfigError`, with a remedy, if a child process cannot import Mooncake."""
    result = subprocess.run(
        _AGENT, env=_environment(), capture_output=True, text=True, errors="replace", check=False
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise ConfigError(f"the Mooncake stage cannot import Mooncake ({cause}); {_remedy(cause)}")


def connect(config: StoreConfig, lent_bytes: int) -> _native.Agents:
    """Start the agents, and wait for them for at most `health_check_timeout_s`.

    As with a stuck mount, a master that does not answer gives a warning and a degraded start.
    """
    require_package()
    name = f"Mooncake at {config.master_server_address}"
    settings = {key: getattr(config, key) for key in MOONCAKE_KEYS} | {"name": name}

    def command(lent: int) -> list[bytes]:
        return list(map(os.fsencode, [*_AGENT, json.dumps(settings | {"lent_bytes": lent})]))

    timeout = config.store_health.health_check_timeout_s
    agents = _native.Agents(
        name=name,
        caller=command(0),
        lender=command(lent_bytes) if lent_bytes else [],
        environment=[os.fsencode(f"{key}={value}") for key, value in _environment().items()],
        probe_timeout=timeout,
        call_timeout=min(3 * timeout, _MAX_CALL_S),
    )
    if problem := agents.await_start(timeout):
        logger.warning("%s; requests may miss until that changes", problem)
    return agents


def _remedy(cause: str) -> str:
    if "libcuda" in cause:
        # All of Mooncake's wheels install the same files, so the old one has to go first.
        return (
            "this wheel needs a CUDA that is not here: uninstall it, and then install "
            "ucm-adapt[mooncake], which needs none"
        )
    if "No module named 'mooncake'" in cause:
        return "install ucm-adapt[mooncake]"
    return "install the system's libibverbs, libnuma and libcurl, which ucm-adapt[mooncake] needs"


def _environment() -> dict[str, str]:
    """The environment variables of an agent."""
    paths = list(map(os.path.abspath, sys.path))
    # An engine may have installed a CUDA build of Mooncake. That build expects torch to have loaded
    # the CUDA runtime, and an agent does not import torch, so it needs the runtime on its path.
    runtimes = [each.parent for path in paths for each in Path(path).glob(_CUDA_RUNTIME)]
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, runtimes)])
    return {
        # The store logs why an agent failed to connect, and then starts another itself.
        "MC_STORE_CLIENT_SETUP_RETRIES": "1",
        **os.environ,
        # A CUDA context would take GPU memory that the engine has planned to use.
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }
