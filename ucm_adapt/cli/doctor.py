"""Say whether a server would work on this machine, or whether a model would be cached."""

from __future__ import annotations

import argparse
import contextlib
import signal
from collections.abc import Iterator, Sequence

from ucm_adapt.errors import ConfigError
from ucm_adapt.tools.doctor.model import gpus

_MODEL_STATUS = {"cached": 0, "bypassed": 1, "refused": 1, "undecided": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it as the server's user, with the server's environment variables. It exits with 0 if "
        "a server would work, 1 if not, and 2 on an error. With --model, 0 means that the launch "
        "would be cached, and 3 that this could not be decided."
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
    launch = parser.add_argument_group(
        "a launch", "ucm-adapt doctor --model NAME_OR_DIR [-- ENGINE FLAGS]"
    )
    launch.add_argument(
        "--model",
        metavar="NAME_OR_DIR",
        help="say whether this model would be cached with those flags; it needs no GPU or weights",
    )
    launch.add_argument(
        "--gpu",
        type=str.lower,
        choices=gpus.GPUS,
        help=f"assume this GPU (default: {gpus.DEFAULT})",
    )
    launch.add_argument("--engine", choices=("vllm", "sglang"), help="needed if both are installed")


def split_engine_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes the flags after `--` off `doctor --model`. argparse would read the first as CONFIG."""
    end = argv.index("--") if "--" in argv else len(argv)
    own = list(argv[:end])
    if own[:1] == ["doctor"] and any(word.partition("=")[0] == "--model" for word in own):
        return own, list(argv[end + 1 :])
    return list(argv), []


def run(args: argparse.Namespace) -> int:
    if args.model is None and (args.gpu or args.engine):
        raise ConfigError("--gpu and --engine need --model")
    if args.model is not None and (args.config or args.trial):
        raise ConfigError(
            "--model takes neither CONFIG nor --trial: give the engine's flags after --, "
            "with our settings among them"
        )
    with _interruptible():
        return _examine_machine(args) if args.model is None else _judge_launch(args)


def _examine_machine(args: argparse.Namespace) -> int:
    from ucm_adapt.tools.doctor import render
    from ucm_adapt.tools.doctor.diagnostics import diagnose
    from ucm_adapt.tools.doctor.findings import would_work
    from ucm_adapt.tools.output.progress import status_line

    findings = []
    with status_line() as show:
        for finding in diagnose(args.config, args.trial, show):
            findings.append(finding)
            if args.format == "text":
                show("")
                print(render.finding_text(finding), flush=True)
    print(render.as_json(findings) if args.format == "json" else render.verdict_text(findings))
    return 0 if would_work(findings) else 1


def _judge_launch(args: argparse.Namespace) -> int:
    from ucm_adapt.tools.doctor.model import render
    from ucm_adapt.tools.doctor.model.judge import choose_engine, judge
    from ucm_adapt.tools.doctor.model.verdict import Launch
    from ucm_adapt.tools.output.progress import status_line

    gpu = gpus.GPUS[args.gpu or gpus.DEFAULT]
    launch = Launch(choose_engine(args.engine), args.model, args.engine_flags, gpu)
    with status_line() as show:
        show("building the model without its weights")
        verdict = judge(launch)
    print((render.as_json if args.format == "json" else render.as_text)(launch, verdict))
    return _MODEL_STATUS[verdict.outcome.value]


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Has signals raise KeyboardInterrupt, as Ctrl-C does, so that child processes are stopped.

    A signal that is being ignored, as SIGHUP is under `nohup`, stays ignored.
    """
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
