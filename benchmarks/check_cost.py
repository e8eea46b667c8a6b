"""Measures `ucm-adapt check` from start to exit, in a new process each time.

    python benchmarks/check_cost.py [--runs N] [ARGUMENT ...]

The arguments are those of `ucm-adapt check`. A first, unmeasured run fetches what is missing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

COMMAND = "import sys; from ucm_adapt.cli import main; sys.exit(main())"


def measure(arguments: list[str]) -> tuple[float, float, int]:
    """Runs the check once, and returns its seconds, peak resident megabytes and exit status."""
    started = time.perf_counter()
    command = [sys.executable, "-c", COMMAND, "check", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, process.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=5)
    options, arguments = parser.parse_known_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if measure(arguments)[2] not in (0, 1):
        sys.exit("the check could not be made")
    seconds, megabytes, statuses = zip(
        *(measure(arguments) for _ in range(options.runs)), strict=True
    )
    print(
        f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, "
        f"peak {max(megabytes):.0f} MB, exit status {statuses[0]}, {options.runs} runs"
    )


if __name__ == "__main__":
    main()
