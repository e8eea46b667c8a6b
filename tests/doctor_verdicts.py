"""Runs `ucm-adapt doctor --model` as on a user's machine, which has none of our test plugins."""

import contextlib
import io
import json
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from ucm_adapt.cli import main

ONLY_OUR_PLUGIN = dict.fromkeys(("VLLM_PLUGINS", "SGLANG_PLUGINS"), "ucm_adapt")


def run(model, *flags, options=(), **variables):
    """Returns the exit status, and all that the doctor prints. `options` are the doctor's own."""
    argv = ["doctor", "--model", str(model), *options, "--", *map(str, flags)]
    with (
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        os.environ.pop("ENABLE_UCM_PATCH", None)
        os.environ.update(ONLY_OUR_PLUGIN | variables)
        return main(argv), output.getvalue()


def run_with_peak_memory(model, *flags):
    """Returns what `run` does, and then the most bytes that one of the doctor's processes held."""
    # Called from here, a child's peak would count pytest's own memory and earlier tests' engines.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        status, output = new_process.submit(run, model, *flags).result()
        usage = new_process.submit(resource.getrusage, resource.RUSAGE_CHILDREN).result()
    return status, output, usage.ru_maxrss * 1024


def verdict_of(model, *flags, gpu="h200", **variables):
    """Returns the JSON output, with the exit status under `status`."""
    status, output = run(model, *flags, options=("--format", "json", "--gpu", gpu), **variables)
    assert status != 2, output
    return json.loads(output) | {"status": status}
