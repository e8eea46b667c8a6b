"""Check a configuration as a start would, and print the resolved settings as JSON."""

from __future__ import annotations

import argparse
import json

from ucm_adapt.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "CONFIG holds our settings, a whole --kv-transfer-config, SGLang's extra configuration, "
        "or either engine's --config file."
    )
    parser.add_argument(
        "file", metavar="CONFIG", help="a YAML or JSON file, inline JSON, or - for standard input"
    )
    parser.add_argument(
        "--engine",
        choices=("vllm", "sglang"),
        default="vllm",
        help="whose defaults apply, if CONFIG could be either's (default: vllm)",
    )


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.store import mooncake, mounts
    from ucm_adapt.tools import launch_settings

    settings = launch_settings.read(args.file, args.engine)
    mounts.require_directories(settings.store)
    if settings.store.uses_mooncake:
        mooncake.require_package()
    for warning in settings.warnings:
        logger.warning("%s", warning)
    print(json.dumps(settings.as_mapping(), indent=2))
    return 0
