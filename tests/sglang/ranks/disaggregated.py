"""A prefill server and a decode server on one store, and what a router does between them."""

import contextlib
import secrets
from concurrent.futures import ThreadPoolExecutor

from tests.cpu_engines.serving import unused_port
from tests.sglang.launching import serve

OFFLOAD = ("--disaggregation-decode-enable-offload-kvcache",)
RADIX_CACHE = ("--disaggregation-decode-enable-radix-cache",)


def serve_decode(model, store, *flags, **options):
    return serve(model, store, "--disaggregation-mode", "decode", *flags, **options)


class Pair(contextlib.ExitStack):
    """Both servers have `flags` and `options`. It answers `ask` as a single server does."""

    def __init__(self, model, store, decode_flags, *flags, **options):
        super().__init__()
        self._port = unused_port()
        flags += ("--disaggregation-bootstrap-port", self._port)
        self.prefill = serve(model, store, "--disaggregation-mode", "prefill", *flags, **options)
        self.decode = serve_decode(model, store, *decode_flags, *flags, **options)

    def __enter__(self):
        with contextlib.ExitStack() as started:
            started.enter_context(self.prefill)
            started.enter_context(self.decode)
            self.push(started.pop_all())
        return self

    def ask(self, prompt, count, **fields):
        """Returns the decode server's answer, and what the prefill server has loaded for it."""
        room = {"bootstrap_port": self._port, "bootstrap_room": 1 + secrets.randbits(60)}
        fields |= room | {"bootstrap_host": "127.0.0.1"}
        with ThreadPoolExecutor(1) as thread:
            prefilled = thread.submit(self.prefill.ask, prompt, count, **fields)
            tokens, logprobs, _ = self.decode.ask(prompt, count, **fields)
            return tokens, logprobs, prefilled.result()[2]

    def flush(self):
        """Empties both servers' own caches, which they do only once their saves have ended."""
        self.prefill.flush()
        self.decode.flush()
