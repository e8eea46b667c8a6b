"""The `ucm-adapt` command.

Each subcommand is a module of this package with two functions: `add_arguments` declares its flags,
and `run` returns its exit status. The first line of the module's docstring is its help text. `run`
imports the code that does the work, so that one command never pays for another's imports, and
`ucm-adapt check` works without the native extension.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

from ucm_adapt import log
from ucm_adapt.cli import bench, check, config, diff, doctor, replay, store, verify
from ucm_adapt.errors import UcmError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand, and turns an expected error into a message and exit status 2."""
    parser = argparse.ArgumentParser(prog="ucm-adapt", description="A persistent, shared KV cache.")
    parser.add_argument("--version", action="version", version=metadata.version("ucm-adapt"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (bench, check, config, diff, doctor, replay, store, verify):
        summary = (command.__doc__ or "").partition("\n")[0]
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    own, engine_flags = doctor.split_engine_flags(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(own, argparse.Namespace(engine_flags=engine_flags))
    try:
        log.configure()
        try:
            return int(args.run(args))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("ucm-adapt: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader of our output has exited, as `head` does. Python flushes standard output once
        # more at exit, which would raise again unless it points to /dev/null.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UcmError, OSError) as error:
        message = "\n".join(map(log.printable, str(error).split("\n")))
        print(f"ucm-adapt: {message}", file=sys.stderr)
        return 2
