"""Stands in for Mooncake's transfer engine, which takes KV from a prefill to a decode server.

Each engine listens on loopback, and writes what it receives into the memory that is registered.
"""

import ctypes
import socket
import socketserver
import struct
import sys
import threading
import types
from unittest import mock

import wrapt

_HEADER = struct.Struct("<QQ")  # the address and length of a write


def lend_to(module):
    """Give our engine to the class in `module`, without making Mooncake seem to be installed."""

    @wrapt.patch_function_wrapper(module, "MooncakeTransferEngine.__init__")
    def with_our_engine(wrapped, _, arguments, options):
        package = types.SimpleNamespace(TransferEngine=TransferEngine)
        with mock.patch.dict(sys.modules, {"mooncake": package, "mooncake.engine": package}):
            return wrapped(*arguments, **options)


class TransferEngine:
    """The calls that SGLang makes. Each returns 0 for success."""

    def __init__(self):
        self._regions = regions = {}

        class Receiver(socketserver.StreamRequestHandler):
            def handle(self):
                while header := self.rfile.read(_HEADER.size):
                    address, length = _HEADER.unpack(header)
                    assert any(at <= address <= at + n - length for at, n in regions.items())
                    ctypes.memmove(address, self.rfile.read(length), length)
                self.wfile.write(b"done")

        self._server = socketserver.TCPServer(("127.0.0.1", 0), Receiver)

    def initialize(self, *_):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return 0

    def get_rpc_port(self):
        return self._server.server_address[1]

    def batch_register_memory(self, addresses, lengths):
        self._regions.update(zip(addresses, lengths, strict=True))
        return 0

    def batch_transfer_sync_write(self, session, sources, targets, lengths):
        with socket.create_connection(("127.0.0.1", int(session.rpartition(":")[2]))) as peer:
            for source, target, length in zip(sources, targets, lengths, strict=True):
                peer.sendall(_HEADER.pack(target, length) + ctypes.string_at(source, length))
            peer.shutdown(socket.SHUT_WR)
            return 0 if peer.recv(4) == b"done" else -1
