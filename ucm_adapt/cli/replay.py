"""Replay a trace of requests, and give the hit ratio at each capacity."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ucm_adapt.cli.arguments import count
from ucm_adapt.inputs import url_scheme

POLICIES = ("lru", "learned", "optimal")


def trace(text: str) -> Path:
    """Parses a trace's path, and refuses a URL with a clear message."""
    if scheme := url_scheme(text):
        raise argparse.ArgumentTypeError(f"expected a file's path, not a URL ({scheme}://...)")
    return Path(text)


def capacities(text: str) -> list[int]:
    """Parses a list such as `1000,2000`. `2,000` and `20G` are refused as likely mistakes."""
    parts = [part.strip() for part in text.split(",")]
    if any(part.startswith("0") for part in parts[1:]):
        raise argparse.ArgumentTypeError(f"commas separate capacities, not thousands: {text!r}")
    if any(part[:1].isdecimal() and part[-1].isalpha() for part in parts):
        raise argparse.ArgumentTypeError(
            f"a trace does not say how large a block is, so give a number of blocks, not {text!r}"
        )
    return [count(part) for part in parts]


def policies(text: str) -> list[str]:
    """Parses a list such as `lru,optimal`."""
    if not set(names := text.split(",")) <= set(POLICIES):
        raise argparse.ArgumentTypeError(f"expected {' or '.join(POLICIES)}, not {text!r}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "lru and learned are the store's own code; optimal knows the future."
    parser.add_argument(
        "traces",
        metavar="TRACE",
        nargs="+",
        type=trace,
        help="in Mooncake's format, or - for standard input; several merge",
    )
    parser.add_argument(
        "--capacity",
        metavar="N[,N...]",
        type=capacities,
        action="extend",
        required=True,
        help="in blocks",
    )
    parser.add_argument(
        "--policy", metavar="|".join(POLICIES), type=policies, action="extend", help="default: all"
    )
    parser.add_argument(
        "--block-tokens",
        metavar="N",
        type=count,
        default=512,
        help="the tokens that each of the trace's ids stands for (default: 512)",
    )
    parser.add_argument(
        "--chunk-tokens",
        metavar="N",
        type=count,
        help="the servers' chunk_tokens, if that is several of the trace's ids (default: one id)",
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw the ratios in an .svg, .png or .pdf file"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: argparse.Namespace) -> int:
    from ucm_adapt.tools.output.progress import progress_bar
    from ucm_adapt.tools.replay import curves, plot
    from ucm_adapt.tools.replay.reader import read_chains

    if args.plot:
        plot.require_drawable(args.plot)
    names = list(dict.fromkeys(args.policy or POLICIES))
    sizes = list(dict.fromkeys(args.capacity))
    with progress_bar() as progress:
        chains = read_chains(args.traces, args.block_tokens, progress)
        chunk_blocks = max(1, (args.chunk_tokens or 0) // args.block_tokens)
        points = curves.replay(chains, names, sizes, progress, chunk_blocks)
    if args.format == "json":
        print(json.dumps([point._asdict() for point in points], indent=2))
    else:
        print(curves.as_table(points, args.block_tokens))
    if args.plot:
        plot.draw(args.plot, curves.by_policy(points), args.block_tokens)
    return 0
