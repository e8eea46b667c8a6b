"""Say whether a server would work on this machine, and what to mend if not."""

from __future__ import annotations

import argparse
import signal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it as the server's user, with the server's environment variables. It exits with 0 if "
        "a server would work, 1 if not, and 2 on an error."
    )
    parser.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="anything that `ucm-adapt config` takes, or just the store's directories",
    )
    parser.add_argument(
        "--trial",
        action="store_true",
        help="also serve two tiny models, restart, and require hits and equal answers",
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.tools.doctor import render
    from ucm_adapt.tools.doctor.diagnostics import diagnose
    from ucm_adapt.tools.doctor.findings import would_work
    from ucm_adapt.tools.output.progress import status_line

    findings = []
    # These signals raise KeyboardInterrupt, as Ctrl-C does, so that the trial's server is stopped.
    # A signal that is being ignored, as SIGHUP is under `nohup`, stays ignored.
    signals = (signal.SIGTERM, signal.SIGHUP)
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in signals
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        with status_line() as show:
            for finding in diagnose(args.config, args.trial, show):
                findings.append(finding)
                if args.format == "text":
                    show("")
                    print(render.finding_text(finding), flush=True)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    print(render.as_json(findings) if args.format == "json" else render.verdict_text(findings))
    return 0 if would_work(findings) else 1
