"""The only code that imports Mooncake. The native store runs it as a child process.

    agent.py                    exits with a reason if Mooncake cannot be imported
    agent.py SETTINGS CHANNELS  connects, and answers on that many sockets until they close

A question is a line: a verb, then for each value `key` or `key,start,length,offset,size`, where
its bytes lie at `offset` in that stretch of the store's buffers. The answer has a field for each,
between tabs: a size, "-" if the value is not there, or else what went wrong.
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

# The descriptors that store/src/stages/remote/child_process.h hands down.
BUFFERS, LIFELINE, FIRST_CHANNEL = 3, 4, 5
FAREWELL_S = 3
SEE_LOG = "set MC_LOG_LEVEL=INFO for Mooncake's own log"

# Of Mooncake's ErrorCode.
TOO_SMALL = -600
MISSING = (-703, -704)
MASTER_LOST = -900
REASONS = {
    -200: "Mooncake has no room: no node lends memory, or all of it holds blocks that are in use",
    -707: "Mooncake's lease ended during the read; raise its master's --default_kv_lease_ttl",
    -800: "a Mooncake storage node cannot be reached",
}


class Client:
    def __init__(self, settings: dict[str, Any]) -> None:
        from mooncake.store import MooncakeDistributedStore, ReplicateConfig

        self._name = settings["name"]
        self._store = MooncakeDistributedStore()
        self._replication = ReplicateConfig()
        self._replication.replica_num = settings["replica_num"]
        self._regions: dict[int, ctypes.c_char] = {}  # the first byte of each, by its start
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
        verbs = {"find": self._find, "get": self._get, "put": self._put, "remove": self._remove}
        # The store may have gone by the time that there is an answer.
        with socket.socket(fileno=fd) as channel, contextlib.suppress(ConnectionError):
            for question in channel.makefile():
                verb, *items = question.split()
                codes = verbs[verb](items)
                if MASTER_LOST in codes:  # every call would now spend seconds on reconnecting
                    give_up(f"{self._name} is not answering")
                channel.sendall("\t".join(map(describe, codes)).encode() + b"\n")

    def close(self) -> None:
        self._store.close()

    def _find(self, keys: list[str]) -> list[int]:
        return [code or MISSING[0] for code in self._store.batch_is_exist(keys)]

    def _get(self, items: list[str]) -> list[int]:
        keys, addresses, sizes = self._locate(items)
        codes: list[int] = self._store.batch_get_into(keys, addresses, sizes)
        for i, code in enumerate(codes):
            if code == TOO_SMALL and (size := self._store.get_size(keys[i])) > sizes[i]:
                codes[i] = size
        return codes

    def _put(self, items: list[str]) -> list[int]:
        return list(self._store.batch_put_from(*self._locate(items), self._replication))

    def _remove(self, keys: list[str]) -> list[int]:
        return list(self._store.batch_remove(keys, force=True))  # our own read holds a lease

    def _locate(self, items: list[str]) -> tuple[list[str], list[int], list[int]]:
        keys, addresses, sizes = [], [], []
        for item in items:
            key, *place = item.split(",")
            start, length, offset, size = map(int, place)
            keys.append(key)
            addresses.append(self._region(start, length) + offset)
            sizes.append(size)
        return keys, addresses, sizes

    def _region(self, start: int, length: int) -> int:
        with self._registering:
            if start not in self._regions:
                first = ctypes.c_char.from_buffer(mmap.mmap(BUFFERS, length, offset=start))
                if self._store.register_buffer(ctypes.addressof(first), length):
                    give_up(f"Mooncake cannot register the store's buffers ({SEE_LOG})")
                self._regions[start] = first
            return ctypes.addressof(self._regions[start])


def describe(code: int) -> str:
    if code >= 0:
        return str(code)
    return "-" if code in MISSING else REASONS.get(code, f"Mooncake gave error {code} ({SEE_LOG})")


def address_towards(master: str) -> str:
    """Ours, on the route to the master or to the first host that would name it. Nothing is sent."""
    first = re.split("[;,]", master.rpartition("://")[2])[0]
    host = re.sub(r":\d+$", "", first).strip("[]")
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def give_up(reason: str) -> NoReturn:
    """The store starts another agent."""
    with contextlib.suppress(OSError):
        os.write(LIFELINE, " ".join(reason.split()).encode(errors="replace") + b"\n")
    os._exit(1)


def silence_mooncake() -> None:
    """It logs several lines for each block of a lost node. Our tracebacks still get out."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for fd in (1, 2):
        os.dup2(nowhere, fd)


def run(settings: dict[str, Any], channels: int) -> None:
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
        os.write(LIFELINE, b"\n")
    # A fork of the parent can hold the lifeline open after the parent has died.
    while os.getppid() == parent and not select.select([LIFELINE], [], [], 1)[0]:
        pass
    signal.alarm(FAREWELL_S)  # which ends this process even while Mooncake holds the GIL
    for thread in threads:
        thread.join()
    client.close()  # or the master would offer our blocks until it missed our heartbeats


def main() -> None:
    if len(sys.argv) > 1:
        return run(json.loads(sys.argv[1]), int(sys.argv[2]))
    try:
        from mooncake.store import MooncakeDistributedStore  # noqa: F401
    except ImportError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
