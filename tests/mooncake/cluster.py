"""A real `mooncake_master` and storage node, from Mooncake's wheel."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.waiting import until


def unused_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


class Daemon:
    """One of Mooncake's programs. `start` waits until it listens, and works again after `kill`."""

    def __init__(self, program, host, port, flags, directory):
        # The package is located but not imported, since it would install signal handlers here.
        if not (package := importlib.util.find_spec("mooncake")):
            raise RuntimeError("these tests need the dependency group `mooncake` of pyproject.toml")
        self._command = [Path(package.origin).with_name(program)]
        self._command += [f"--{flag}={value}" for flag, value in flags.items()]
        self._address = host, port
        self._log = Path(directory, f"{program}.log")
        self.process = None

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        until(self._listens)

    def freeze(self):
        """Send SIGSTOP, and wait until every thread has stopped, which can take a while."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0


class Cluster:
    """A master, with `flags`, and one storage node. Leaving the context kills what was started."""

    def __init__(self, directory, host="127.0.0.1", **flags):
        port, node_port = unused_port(), unused_port()
        self.address = f"{host}:{port}"
        flags |= {"rpc_address": host, "rpc_port": port, "rpc_thread_num": 2}
        flags |= {"metrics_host": host, "metrics_port": unused_port()}
        flags.setdefault("client_ttl", 3)
        self.master = Daemon("mooncake_master", host, port, flags, directory)
        flags = {"host": host, "port": node_port, "master_server_address": self.address}
        flags |= {"metadata_server": "P2PHANDSHAKE", "global_segment_size": "128MB"}
        self.node = Daemon("mooncake_client", host, node_port, flags, directory)

    def start(self):
        self.master.start()
        self.node.start()
        return self

    def client(self, code):
        """Run Python code in a child process, in which `store` is Mooncake's own client."""
        arguments = ("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", self.address)
        preamble = (
            "from mooncake.store import MooncakeDistributedStore\n"
            f"store = MooncakeDistributedStore()\nassert store.setup(*{arguments}) == 0\n"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", preamble + code], **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.node.kill()
        self.master.kill()
