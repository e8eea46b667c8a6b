"""Starts SGLang's real server by forking from a process that has already imported SGLang.

Nearly all of an ordinary start is spent on imports, which each of the server's processes repeats.
Here they happen once, and the server forks its own processes too. No plugin is loaded before the
fork, so each server decides for itself whether it is patched.
"""

import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time

import psutil

_IMPORTED_ONCE = ("sglang.srt.entrypoints.http_server", "sglang.srt.models.registry")


class Fork:
    """A forked server. It has the part of `subprocess.Popen` that `Serving` uses."""

    def __init__(self, arguments, directory, env, log, shared_env):
        parent = _parent(**shared_env)
        print(json.dumps([arguments, str(directory), env, str(log)]), file=parent.stdin, flush=True)
        self.pid = int(parent.stdout.readline())

    def poll(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE:
                return None
        return 0

    def wait(self):
        while self.poll() is None:
            time.sleep(0.01)


@functools.cache
def _parent(**env):
    """The process that forks the servers. It ends with this one, which holds its input open."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        env=os.environ | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _fork_on_request():
    """Returns only in a new server's process, with what that server was asked to be."""
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for module in _IMPORTED_ONCE:
            importlib.import_module(module)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the servers
        for line in sys.stdin:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setsid()
                print(os.getpid(), file=replies)
                return json.loads(line)
    os._exit(0)


def _become_server(arguments, directory, env, log, env_before_imports):
    from sglang.srt.models import registry
    from sglang.srt.plugins import load_plugins

    os.chdir(directory)
    sys.path.insert(0, directory)  # as `python -m` does
    set_by_imports = dict(os.environ.items() - env_before_imports.items())
    os.environ.clear()
    os.environ.update(set_by_imports | env)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)

    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None  # SGLang would choose "spawn"
    load_plugins()
    registry.import_model_classes.cache_clear()
    registry.ModelRegistry.register("sglang.srt.models", overwrite=True)
    sys.argv[1:] = arguments
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    first_env = dict(os.environ)
    _become_server(*_fork_on_request(), first_env)
