"""Starts the processes through which a store reaches Mooncake. docs/mooncake.md says why."""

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
# At 60 s Mooncake gives a transfer up by itself, but leaves it in flight.
_LONGEST_CALL_S = 50


def require_package() -> None:
    """In another process, since importing it installs signal handlers."""
    trial = subprocess.run(
        _AGENT, env=_environment(), capture_output=True, text=True, errors="replace", check=False
    )
    if trial.returncode:
        cause = trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"
        raise ConfigError(f"the Mooncake stage cannot import Mooncake ({cause}); {_remedy(cause)}")


def connect(config: StoreConfig, lent_bytes: int) -> _native.Agents:
    """Waits only as long as for a mount: a silent master means a degraded start."""
    require_package()
    name = f"Mooncake at {config.master_server_address}"
    settings = {key: getattr(config, key) for key in MOONCAKE_KEYS} | {"name": name}

    def command(lent: int) -> list[bytes]:
        return list(map(os.fsencode, [*_AGENT, json.dumps(settings | {"lent_bytes": lent})]))

    patience = config.store_health.health_check_timeout_s
    agents = _native.Agents(
        name=name,
        caller=command(0),
        lender=command(lent_bytes) if lent_bytes else [],
        environment=[os.fsencode(f"{key}={value}") for key, value in _environment().items()],
        probe_timeout=patience,
        call_timeout=min(3 * patience, _LONGEST_CALL_S),
    )
    if problem := agents.await_start(patience):
        logger.warning("%s; requests may miss until that changes", problem)
    return agents


def _remedy(cause: str) -> str:
    if "libcuda" in cause:
        # All of Mooncake's wheels install the same files, so two of them would be mixed.
        return (
            "this wheel needs a CUDA that is not here: uninstall it, and then install "
            "ucm-adapt[mooncake], which needs none"
        )
    if "No module named 'mooncake'" in cause:
        return "install ucm-adapt[mooncake]"
    return "install the system's libibverbs, libnuma and libcurl, which ucm-adapt[mooncake] needs"


def _environment() -> dict[str, str]:
    paths = list(map(os.path.abspath, sys.path))
    # A CUDA wheel, which an engine may have brought, counts on torch having loaded one of these.
    runtimes = [each.parent for path in paths for each in Path(path).glob(_CUDA_RUNTIME)]
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, runtimes)])
    return {
        "MC_STORE_CLIENT_SETUP_RETRIES": "1",  # we try again ourselves, having said why
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",  # a context would take memory that the engine counts on
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }
