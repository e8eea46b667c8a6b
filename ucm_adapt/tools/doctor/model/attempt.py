"""Tries a launch in the child process, and turns the way in which that ends into a verdict."""

from __future__ import annotations

import argparse
import os
import pkgutil
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from ucm_adapt.compat import switch
from ucm_adapt.errors import ConfigError, UcmError
from ucm_adapt.tools.doctor.model import checkpoint, simulation
from ucm_adapt.tools.doctor.model.engines import STARTS, Start
from ucm_adapt.tools.doctor.model.verdict import Launch, Outcome, Verdict, merged

_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without these variables, an engine connects to a public address to learn its own.
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "HOST_IP"), "127.0.0.1"),
}
# These variables would have the engine use a real device, or the files of a server that is running.
_NOT_INHERITED = ("SGLANG_USE_CPU_ENGINE", "PROMETHEUS_MULTIPROC_DIR", *switch.BINDING_VARIABLES)


def verdicts(launch: Launch, scratch: str) -> Iterator[Verdict]:
    """Yields the verdict so far before the model is built, since that may crash this process."""
    assumptions = [f"each rank has an {launch.gpu.name}, with room for the weights and the KV"]
    if switch.VARIABLE not in os.environ:
        os.environ[switch.VARIABLE] = "1"
        assumptions.append(f"{switch.VARIABLE}=1; set it to 0 to judge a launch without it")
    start = _begin(launch)
    try:
        other_cache = start.configure(launch.model, launch.flags, {"storage_backends": scratch})
    except _FlagError as error:
        raise ConfigError(f"{launch.engine} rejects the flags: {error}") from None
    except SystemExit:
        raise ConfigError(f"with these flags, {launch.engine} exits and starts no server") from None
    except UcmError as error:
        yield Verdict(Outcome.REFUSED, str(error), assumptions=(*assumptions, *start.assumptions))
        return
    except Exception as error:  # noqa: BLE001 (engines report a bad launch in any class)
        cause = checkpoint.explain(launch.model, error) or _describe(error)
        raise ConfigError(f"{launch.engine} cannot start this launch: {cause}") from None
    if other_cache:
        yield Verdict(Outcome.BYPASSED, other_cache)
        return
    verdict = Verdict(Outcome.UNDECIDED, assumptions=(*assumptions, *start.assumptions))
    yield verdict
    try:
        caches = merged(start.build())
        yield replace(verdict, outcome=Outcome.CACHED, caches=caches, bypasses=(*start.bypasses,))
    except UcmError as error:
        yield replace(verdict, outcome=Outcome.REFUSED, reason=str(error))
    except (Exception, SystemExit) as error:  # noqa: BLE001
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        yield verdict.stopped_by(f"{_describe(error)} (in {where})")


class _FlagError(Exception):
    """The engine's parser rejects a flag."""


def _begin(launch: Launch) -> Start:
    def reject(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise _FlagError(message)

    # argparse would print its usage, which has hundreds of flags, and exit.
    argparse.ArgumentParser.error = reject  # type: ignore[assignment, method-assign]
    for name in _NOT_INHERITED:
        os.environ.pop(name, None)
    os.environ.update(_QUIET)
    simulation.start(launch.engine, launch.gpu)
    start: Start = pkgutil.resolve_name(STARTS[launch.engine])()
    return start


def _describe(error: BaseException) -> str:
    """Returns an error's message, without the dump of arguments that pydantic adds to it."""
    message = str(error).partition(" [type=")[0].rpartition("Value error, ")[2].strip()
    return message if isinstance(error, ValueError) else f"{type(error).__name__}: {message}"
