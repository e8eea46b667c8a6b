"""The `settings` topic: reads the settings as the installed engine's server would read them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from ucm_adapt.config import Settings, paths, read_mapping
from ucm_adapt.errors import UcmError
from ucm_adapt.sglang.storage import settings as sglang_settings
from ucm_adapt.store import StoreConfig, mooncake
from ucm_adapt.tools import launch_settings
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.findings import Finding, Topic

# The settings that apply without CONFIG. The default pipeline needs a directory, so the memory tier
# alone stands in for it.
DEFAULTS = Settings(StoreConfig([], store_pipeline="Cache"))
TIMEOUT_S = 30

_READ = f"{__name__}:read_in_child"


def diagnose(source: str | None, engines: Collection[str]) -> tuple[Settings, list[Finding]]:
    """Returns the settings for the later topics, and the findings about them.

    The settings are `DEFAULTS` if `source` is None or cannot be read.
    """
    topic = Topic("settings", launch_settings.label(source or ""))
    if source is None:
        return DEFAULTS, [topic.ok("the defaults; give CONFIG to have its directories examined")]
    for_sglang = list(engines) == ["sglang"]
    try:
        ((settings, warnings),) = child.results(_READ, source, for_sglang, timeout_s=TIMEOUT_S)
    except child.ChildTimeoutError as error:
        return DEFAULTS, [topic.problem(str(error), "restore the mount that it is on")]
    except UcmError as error:
        return DEFAULTS, [Topic("settings").problem(str(error), "correct that, and run this again")]
    findings = [topic.ok(f"the pipeline is {settings.store.store_pipeline}")]
    if settings.store.storage_backends and not settings.store.posix_capacity_gb:
        text = "nothing limits the store, which grows until its disk is full"
        findings.append(topic.warning(text, "set posix_capacity_gb"))
    for warning in warnings:
        fix = "remove it" if "has no effect" in warning else "correct that"
        findings.append(Topic("settings").warning(warning, fix))
    return settings, findings


def read_in_child(source: str, for_sglang: bool) -> Iterator[tuple[Settings, list[str]]]:
    """Yields the settings and their warnings. `source` may be on a mount that hangs."""
    # Given on SGLang's command line, `source` would be used instead of this variable.
    os.environ.pop(sglang_settings.FILE_VARIABLE, None)
    if not _names_directories(source):
        settings = launch_settings.read(source, "sglang" if for_sglang else "vllm")
    else:
        inline = {"storage_backends": paths.from_arguments([source], "CONFIG")}
        settings = sglang_settings.read(inline) if for_sglang else read_mapping(inline, "CONFIG")
    if settings.store.uses_mooncake:
        mooncake.require_package()
    # SGLang's settings also warn about environment variables. Those warnings start with the
    # variable's name, and are left to the `variables` topic.
    yield settings, [each for each in settings.warnings if each.split()[0] not in os.environ]


def _names_directories(source: str) -> bool:
    """Returns whether `source` is a directory, or a list such as `/mnt/a:/mnt/b`."""
    if os.path.exists(source):
        return os.path.isdir(source)
    return ":" in source and not launch_settings.is_inline(source)
