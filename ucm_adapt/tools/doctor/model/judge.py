"""Chooses the engine, and has a child process try the launch."""

from __future__ import annotations

import tempfile

from ucm_adapt.compat import matrix
from ucm_adapt.errors import ConfigError, UcmError
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.model import checkpoint
from ucm_adapt.tools.doctor.model.engines import STARTS
from ucm_adapt.tools.doctor.model.verdict import Launch, Verdict

_IN_CHILD = f"{__package__}.attempt:verdicts"
_TIMEOUT_S = 600


def choose_engine(named: str | None) -> str:
    """Returns the engine to ask, which has to be named only if both are installed."""
    wanted = [named] if named else list(STARTS)
    installed = [name for name in wanted if matrix.is_installed(name)]
    if not installed:
        raise ConfigError(
            f"--model needs {' or '.join(wanted)}: run it in the environment that has the engine"
        )
    if len(installed) > 1:
        raise ConfigError("both vLLM and SGLang are installed: choose one with --engine")
    return installed[0]


def judge(launch: Launch) -> Verdict:
    """Raises a `UcmError` if the engine itself cannot read the flags or the configuration."""
    checkpoint.require_readable(launch.model)
    verdicts: list[Verdict] = []
    with tempfile.TemporaryDirectory(prefix="ucm-adapt-doctor-") as scratch:
        try:
            verdicts.extend(child.results(_IN_CHILD, launch, scratch, timeout_s=_TIMEOUT_S))
        except child.ChildError as error:
            if not verdicts:
                raise UcmError(f"{launch.engine} could not read the launch: {error}") from None
            return verdicts[-1].stopped_by(str(error))
    return verdicts[-1]
