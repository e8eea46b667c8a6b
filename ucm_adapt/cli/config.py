"""Check a configuration file as a start would, and print the resolved settings as JSON."""

from __future__ import annotations

import argparse
import json

from ucm_adapt.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the YAML file that UCM_CONFIG_FILE names")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.store import config, mooncake, mounts

    settings = config.read_file(args.file)
    mounts.require_directories(settings.store)
    if settings.store.uses_mooncake:
        mooncake.require_package()
    for warning in settings.warnings:
        logger.warning("%s", warning)
    print(json.dumps(settings.as_mapping(), indent=2))
    return 0
