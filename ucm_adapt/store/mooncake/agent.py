"""The agent: a program that makes Mooncake's calls for a store, as the store's child process.

This is the only code that imports Mooncake. It is run in one of two ways:

    agent.py                    Exits with the cause if Mooncake cannot be imported.
    agent.py SETTINGS CHANNELS  Connects, and serves that many sockets until they close.

A request is one line: a verb (find, get, put or remove) and then an item for each block. For find
and remove, an item is `key`. For get and put it is `key,start,length,offset,size`. There, `start`
and `length` name a region of the store's shared buffers, and the block has `size` bytes at `offset`
in that region.

The reply is one line with a field for each item, separated by tabs. A field is a number on success
(for get, the value's size), "-" if the key is missing, or else the text of an error.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import re
import select
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

# The descriptors that store/src/stages/remote/child_process.h passes to this process:
# the shared buffers, a socket for our status whose closing tells us to exit, and the first of the
# sockets that carry requests.
BUFFERS, CONTROL, FIRST_CHANNEL = 3, 4, 5
# The time allowed for telling the master that we are leaving.
SHUTDOWN_TIMEOUT_S = 3
SEE_LOG = "set MC_LOG_LEVEL=INFO for Mooncake's own log"

# These are values of Mooncake's `ErrorCode`.
TOO_SMALL = -600
MISSING = (-703, -704)
MASTER_LOST = -900
REASONS = {
    -200: "Mooncake has no room: no node lends memory, or all of it holds blocks that are in use",
    -707: "Mooncake's lease ended during the read; raise its master's --default_kv_lease_ttl",
    -800: "a Mooncake storage node cannot be reached",
}


class Client:
    """A connection to a Mooncake cluster. One thread for each socket calls `serve`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig

        self._name = settings["name"]
        self._store = MooncakeDistributedStore()
        self._replication = ReplicateConfig()
        self._replication.replica_num = settings["replica_num"]
        # The first byte of each mapped region, by the region's start in the shared buffers.
        self._regions: dict[int, ctypes.c_char] = {}
        self._registering = threading.Lock()
        master = settings["master_server_address"]
        try:
            host = settings["local_hostname"] or address_towards(master)
        except OSError as error:
            give_up(f"{self._name} cannot be reached: {error.strerror}")
        # With a metadata server, Mooncake would otherwise announce the first interface's address.
        os.environ.setdefault("MC_TCP_BIND_ADDRESS", host)
        failed = self._store.setup(
            local_hostname=host,
            metadata_server=settings["metadata_server"],
            global_segment_size=settings["lent_bytes"],
            local_buffer_size=0,
            protocol=settings["protocol"],
            rdma_devices=settings["device_name"],
            master_server_addr=master,
        )
        if failed:
            give_up(f"{self._name} is not answering, or the client cannot start ({SEE_LOG})")

    def serve(self, fd: int) -> None:
        """Reply to the requests on one socket until the store closes it."""
        verbs = {
            "find": self._find,
            "get": self._get,
            "put": self._put,
            "remove": self._remove,
            "size": self._size,
        }
        # The store may have closed the socket by the time that a reply is ready.
        with socket.socket(fileno=fd) as channel, contextlib.suppress(ConnectionError):
            for request in channel.makefile():
                verb, *items = request.split()
                codes = verbs[verb](items)
                # Without its master, the client would spend seconds on reconnecting in every call.
                if MASTER_LOST in codes:
                    give_up(f"{self._name} is not answering")
                channel.sendall("\t".join(map(describe, codes)).encode() + b"\n")

    def close(self) -> None:
        self._store.close()

    def _find(self, keys: list[str]) -> list[int]:
        return [code or MISSING[0] for code in self._store.batch_is_exist(keys)]

    def _get(self, items: list[str]) -> list[int]:
        keys, addresses, sizes = self._locate(items)
        codes: list[int] = self._store.batch_get_into(keys, addresses, sizes)
        # A value that is too large for its buffer is reported by its real size, from which the
        # store can tell that the value is damaged.
        for i, code in enumerate(codes):
            if code == TOO_SMALL and (size := self._store.get_size(keys[i])) > sizes[i]:
                codes[i] = size
        return codes

    def _put(self, items: list[str]) -> list[int]:
        return list(self._store.batch_put_from(*self._locate(items), self._replication))

    def _remove(self, keys: list[str]) -> list[int]:
        # Our own read of the damaged value has taken a lease on it, which only `force` overrides.
        return list(self._store.batch_remove(keys, force=True))

    def _size(self, keys: list[str]) -> list[int]:
        return [self._store.get_size(key) for key in keys]

    def _locate(self, items: list[str]) -> tuple[list[str], list[int], list[int]]:
        """Parse the items of a get or put into keys, addresses in this process, and sizes."""
        keys, addresses, sizes = [], [], []
        for item in items:
            key, *numbers = item.split(",")
            start, length, offset, size = map(int, numbers)
            keys.append(key)
            addresses.append(self._region(start, length) + offset)
            sizes.append(size)
        return keys, addresses, sizes

    def _region(self, start: int, length: int) -> int:
        """The address of a region, which is mapped and registered with Mooncake at first use."""
        with self._registering:
            if start not in self._regions:
                first = ctypes.c_char.from_buffer(mmap.mmap(BUFFERS, length, offset=start))
                if self._store.register_buffer(ctypes.addressof(first), length):
                    give_up(f"Mooncake cannot register the store's buffers ({SEE_LOG})")
                self._regions[start] = first
            return ctypes.addressof(self._regions[start])


def describe(code: int) -> str:
    """The field of a reply that stands for one of Mooncake's results."""
    if code >= 0:
        return str(code)
    return "-" if code in MISSING else REASONS.get(code, f"Mooncake gave error {code} ({SEE_LOG})")


def address_towards(master: str) -> str:
    """This host's address on the route to the master, or to the first host of an etcd:// address.

    Connecting a UDP socket makes the kernel choose the route, and sends no packet.
    """
    first = re.split("[;,]", master.rpartition("://")[2])[0]
    host = re.sub(r":\d+$", "", first).strip("[]")
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def give_up(reason: str) -> NoReturn:
    """Tell the store the reason, and exit. The store then starts another agent."""
    with contextlib.suppress(OSError):
        os.write(CONTROL, " ".join(reason.split()).encode(errors="replace") + b"\n")
    os._exit(1)


def silence_mooncake() -> None:
    """Discard Mooncake's output, which has several lines for each block of a lost node.

    Python's own `sys.stderr` keeps working, so our tracebacks still appear.
    """
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    devnull = os.open(os.devnull, os.O_WRONLY)
    for fd in (1, 2):
        os.dup2(devnull, fd)


def run(settings: dict[str, Any], channels: int) -> None:
    """Serve the store until it closes the control socket or its process dies."""
    parent = os.getppid()
    os.closerange(FIRST_CHANNEL + channels, os.sysconf("SC_OPEN_MAX"))
    if not os.environ.get("MC_LOG_LEVEL"):
        silence_mooncake()
    client = Client(settings)
    threads = [
        threading.Thread(target=client.serve, args=(FIRST_CHANNEL + i,)) for i in range(channels)
    ]
    for thread in threads:
        thread.start()
    with contextlib.suppress(ConnectionError):
        os.write(CONTROL, b"\n")  # An empty line means that we are ready.
    # A fork of the parent can hold the socket open after the parent has died, so check both.
    while os.getppid() == parent and not select.select([CONTROL], [], [], 1)[0]:
        pass
    signal.alarm(SHUTDOWN_TIMEOUT_S)  # SIGALRM ends us even while Mooncake holds the GIL.
    for thread in threads:
        thread.join()
    # Without this, the master would go on offering our blocks until it missed our heartbeats.
    client.close()


def main() -> None:
    if len(sys.argv) > 1:
        return run(json.loads(sys.argv[1]), int(sys.argv[2]))
    try:
        from mooncake.store import MooncakeDistributedStore  # noqa: F401
    except ImportError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
