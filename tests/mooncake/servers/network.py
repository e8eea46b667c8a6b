"""Hosts as network namespaces on a bridge of their own, with no route out. Needs root and `ip`."""

import contextlib
import ctypes
import os
import subprocess

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), "cannot create or enter a network namespace")


@contextlib.contextmanager
def _restoring_namespace():
    with open(_OWN) as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


class Host:
    """A network namespace. It has no name, so after `close` it ends with its last process."""

    def __init__(self, address):
        self.address = address
        with _restoring_namespace():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._namespace = os.open(_OWN, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._namespace}"
        self.ip("link set lo up")

    @contextlib.contextmanager
    def entered(self):
        """Within this context, the sockets and processes that the thread makes are this host's."""
        with _restoring_namespace():
            _check(_libc.setns(self._namespace, _CLONE_NEWNET))
            yield

    def ip(self, *commands):
        with self.entered():
            for command in commands:
                subprocess.run(["ip", *command.split()], check=True)

    def close(self):
        os.close(self._namespace)


@contextlib.contextmanager
def hosts(count):
    """Yield `count` hosts that can reach each other. The first one has the bridge."""
    with contextlib.ExitStack() as made:
        every = [
            made.enter_context(contextlib.closing(Host(f"10.77.0.{n + 1}"))) for n in range(count)
        ]
        hub, *others = every
        hub.ip("link add eth0 type bridge")
        for n, host in enumerate(others):
            pair = f"link add port{n} type veth peer name eth0 netns {host.path}"
            hub.ip(pair, f"link set port{n} master eth0 up")
        for host in every:
            host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        yield every
