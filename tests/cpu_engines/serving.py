"""Runs either engine's real server on loopback, for the tests, the demo and the benchmarks."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

START_TIMEOUT_S = 400

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class StartError(Exception):
    """The server did not start. The exception's message is the server's log."""

    def __init__(self, log, survivors):
        super().__init__(log)
        self.survivors = survivors  # The command lines of the processes that did not exit.


def unused_port():
    """A free port below the kernel's ephemeral range.

    An ephemeral port could be given to one of the engine's own sockets before the server binds it.
    """
    while True:
        with contextlib.suppress(OSError), socket.socket() as unused:
            unused.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000)))
            return port


class Serving:
    """A server process, which runs for the length of a `with` block.

    `on_wait` is called twice a second while the server starts.
    """

    def __init__(self, command, directory, env=(), on_wait=None):
        port = unused_port()
        self._url = f"http://127.0.0.1:{port}"
        self._log = Path(directory, f"server-{port}.log")
        self._on_wait = on_wait
        self._command = [*command, "--host", "127.0.0.1", "--port", port]
        self._directory = directory
        self._env = {**os.environ, "ENABLE_UCM_PATCH": "1", "UC_LOGGER_LEVEL": "debug", **dict(env)}

    def __enter__(self):
        self._log.write_bytes(b"")
        self._process = self._start(list(map(str, self._command)))
        try:
            self._await_health()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.log[-8000:], file=sys.stderr)
        try:
            self._process.terminate()
            self._process.wait(60)
        finally:
            self.kill()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    @property
    def url(self):
        return self._url

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def post(self, route, body, headers=(), method="POST"):
        request = urllib.request.Request(
            self._url + route,
            json.dumps(body).encode(),
            {"Content-Type": "application/json", **dict(headers)},
            method=method,
        )
        return _direct.open(request, timeout=START_TIMEOUT_S)

    def metric(self, name, **labels):
        """Returns the value of the only sample that has this name and these labels."""
        with _direct.open(self._url + "/metrics", timeout=60) as stream:
            families = text_string_to_metric_families(stream.read().decode())
        samples = [sample for family in families for sample in family.samples]
        (value,) = (
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )
        return value

    def transferred(self, kind):
        """The blocks and bytes moved so far, over all ranks. `kind` is "load" or "save"."""
        lines = re.findall(rf"\[ucm-adapt\] {kind}.*, blocks: (\d+), bytes: (\d+), time", self.log)
        return sum(int(blocks) for blocks, _ in lines), sum(int(size) for _, size in lines)

    def await_saved(self, blocks):
        deadline = time.monotonic() + 60
        while (saved := self.transferred("save")[0]) < blocks:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {saved} of {blocks} blocks were saved")
            time.sleep(0.05)

    def _start(self, command):
        with self._log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self._directory,
                env=self._env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _await_health(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _direct.open(self._url + "/health", timeout=5):
                return
            if self._on_wait:
                self._on_wait()
            time.sleep(0.5 if self._on_wait else 0.1)
        deadline = time.monotonic() + 30
        while (survivors := self._processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        raise StartError(self.log, survivors)

    def _processes(self):
        found = []
        for process in psutil.process_iter(["cmdline", "status"]):
            with contextlib.suppress(ProcessLookupError):
                if (
                    os.getsid(process.pid) == self._process.pid
                    and process.info["status"] != "zombie"
                ):
                    found.append(process.info["cmdline"])
        return found
