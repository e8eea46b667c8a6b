"""Prove that a live server reuses what it, or another, has stored."""

from __future__ import annotations

import argparse
import math
import os

from ucm_adapt.cli.arguments import count


def amount(text: str) -> float:
    """Parses a finite number above 0."""
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it once to store seeded prompts, and again with --replay after a restart or against "
        "another host. It exits with 0 if every check passes, 1 if one fails, and 2 on an error."
    )
    parser.add_argument("url", metavar="URL", help="such as http://localhost:8000")
    parser.add_argument(
        "--replay", action="store_true", help="require hits, completed loads and the same answers"
    )
    for option, kind, default, meaning in (
        ("--seed", int, 0, "chooses the prompts"),
        ("--prompts", count, 4, "how many"),
        ("--prompt-tokens", count, 900, "the length of each, which has to exceed a block"),
        ("--tolerance", amount, 0.02, "a difference in a log-probability that always passes"),
        ("--timeout", amount, 120, "seconds for a request, and for the saves"),
    ):
        summary = f"{meaning} (default: {default})"
        parser.add_argument(option, type=kind, default=default, metavar="N", help=summary)
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY")
    parser.add_argument("--metrics-url", metavar="URL", help="default: URL/metrics")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.tools.output.progress import progress_bar
    from ucm_adapt.tools.verify.client import Client
    from ucm_adapt.tools.verify.verification import Verification

    key = args.api_key or os.environ.get("OPENAI_API_KEY")
    client = Client(args.url, args.metrics_url, key, args.timeout)
    model = args.model or client.model()
    client.require_metrics()
    with progress_bar() as progress:
        verification = Verification(
            client, model, args.seed, args.prompts, args.prompt_tokens, args.tolerance, progress
        )
        report = verification.replay() if args.replay else verification.store()
    print(report.as_json() if args.format == "json" else report.as_text())
    return 0 if report.passed else 1
