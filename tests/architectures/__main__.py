"""The sweep's command line, which `nox -s architectures` runs."""

import argparse
import collections
import os
import shutil
import sys

# Otherwise vLLM configures every logger again at each start, which doubles the time of a start.
os.environ["VLLM_CONFIGURE_LOGGING"] = "0"

from tests.architectures import report, results
from tests.architectures.expected import judged
from tests.architectures.listing import architectures
from tests.architectures.preload import preload
from tests.architectures.trial import try_architecture


def main():
    parser = argparse.ArgumentParser(prog="nox -s architectures --")
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help="by default, all")
    parser.add_argument(
        "--resume", action="store_true", help="try only those with no result, or a failed one"
    )
    parser.add_argument(
        "--write", action="store_true", help="then put all the results in docs/architectures.md"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in architectures()]:
        parser.error(f"vLLM and transformers do not both have {', '.join(unknown)}")
    chosen = args.names or list(architectures())
    for name, result in results.read(chosen).items():
        # Delete old results before any trial, so that --resume never takes them for this run's.
        if not args.resume or judged(name, result).outcome == results.FAILED:
            results.file_of(name).unlink()
    if untried := [name for name in chosen if not results.file_of(name).exists()]:
        preload()
        for name in untried:
            _try(name)

    verdicts = {name: judged(name, result) for name, result in results.read(chosen).items()}
    counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in results.OUTCOMES))
    print(f"Each one's model, store, log and result.json are in {results.HOME}")
    if failed := [name for name, verdict in verdicts.items() if verdict.outcome == results.FAILED]:
        sys.exit(f"Failed: {' '.join(failed)}")
    if args.write:
        report.write(architectures())


def _try(name):
    """Try one architecture in an empty directory, then save and print the result."""
    directory = results.HOME / name
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    result = try_architecture(name, directory)
    results.write(name, result)
    outcome, reason = judged(name, result)
    print(f"{name}: {outcome}.", " ".join(reason.split())[:400], flush=True)


if __name__ == "__main__":
    main()
