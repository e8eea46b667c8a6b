"""The settings, read as the installed engine's server would read them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from ucm_adapt.doctor import child
from ucm_adapt.doctor.findings import Finding, Topic
from ucm_adapt.errors import UcmError
from ucm_adapt.sglang import settings as sglang_settings
from ucm_adapt.store import StoreConfig, mooncake
from ucm_adapt.store.config import Settings, environment_warnings, read_mapping
from ucm_adapt.store.config.resolve import FILE_KEY

# With no directory to name, this stands for the default pipeline.
DEFAULTS = Settings(StoreConfig([], store_pipeline="Cache"))
PATIENCE_S = 30


def examine(source: str | None, engines: Collection[str]) -> tuple[Settings, list[Finding]]:
    """The settings to go on with, which are the defaults if `source` gives none."""
    topic = Topic("settings", source or "")
    if source is None:
        return DEFAULTS, [topic.ok("the defaults; give CONFIG to have its directories examined")]
    arguments = (source, list(engines) == ["sglang"])
    try:
        ((settings, warnings),) = child.results(f"{__name__}:read", *arguments, patience=PATIENCE_S)
    except child.SilenceError as error:
        return DEFAULTS, [topic.problem(str(error), "restore the mount that it is on")]
    except UcmError as error:
        return DEFAULTS, [Topic("settings").problem(str(error), "correct that, and run this again")]
    findings = [topic.ok(f"the pipeline is {settings.store.store_pipeline}")]
    if settings.store.storage_backends and not settings.store.posix_capacity_gb:
        text = "nothing limits the store, which grows until its disk is full"
        findings.append(topic.warning(text, "set posix_capacity_gb"))
    return settings, findings + [Topic("settings").warning(each, "remove it") for each in warnings]


def read(source: str, for_sglang: bool) -> Iterator[tuple[Settings, list[str]]]:
    """For a child process, since `source` may be on a mount that hangs."""
    key = "storage_backends" if os.path.isdir(source) else FILE_KEY
    if for_sglang:
        # On SGLang's launch line, `source` would take this variable's place.
        os.environ.pop(sglang_settings.FILE_VARIABLE, None)
        settings = sglang_settings.read({key: source})
        about_variables = environment_warnings()
    else:
        settings, about_variables = read_mapping({key: source}, "CONFIG"), []
    if settings.store.uses_mooncake:
        mooncake.require_package()
    yield settings, [warning for warning in settings.warnings if warning not in about_variables]
