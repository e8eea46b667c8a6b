"""An HTTP client for the routes that every engine has: models, completions and metrics."""

from __future__ import annotations

import contextlib
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ucm_adapt.errors import UcmError
from ucm_adapt.log import printable
from ucm_adapt.metrics import catalogue
from ucm_adapt.tools.verify import advice
from ucm_adapt.tools.verify.answers import GeneratedToken

ANSWER_TOKENS = 8

_TOP_LOGPROBS = 5
# A response is read only up to these sizes. A page of metrics is far longer than any JSON.
_MAX_METRICS_BYTES = 64 << 20
_MAX_JSON_BYTES = 4 << 20

# The value of each counter, by its name without the `ucm:` prefix.
Counts = dict[str, float]


class ServerError(UcmError):
    """The server cannot be reached, or does not answer as an engine would."""


class Client:
    """A client of one server. A request that fails raises `ServerError`, with advice."""

    def __init__(
        self,
        url: str,
        metrics_url: str | None,
        api_key: str | None,
        timeout: float,
        *,
        use_proxies: bool = True,
    ) -> None:
        proxies = urllib.request.ProxyHandler(None if use_proxies else {})
        self._opener = urllib.request.build_opener(proxies)
        self.url = _validated_url(url).rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self._metrics_url = _validated_url(metrics_url or f"{self.url}/metrics")
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UcmError("the API key has a character that no HTTP header can carry")

    def is_healthy(self) -> bool:
        try:
            self._fetch(f"{self.url}/health", advice.Route.HEALTH)
        except ServerError:
            return False
        return True

    def model(self) -> str:
        """Returns the first model that the server lists. That is the base model, not an adapter."""
        page = self._fetch(f"{self.url}/v1/models", advice.Route.MODELS)
        try:
            return str(json.loads(page)["data"][0]["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ServerError(f"{self.url}/v1/models lists no model: give --model") from None

    def complete(
        self,
        model: str,
        prompt: Sequence[int],
        salt: str | None = None,
        tokens: int = ANSWER_TOKENS,
    ) -> list[GeneratedToken]:
        """Returns the greedy answer to a prompt of token ids.

        With a `salt`, the request hits only KV that was computed under the same salt, and it saves
        nothing to the store.
        """
        body = {"model": model, "prompt": prompt, "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": _TOP_LOGPROBS}
        if salt is not None:
            # vLLM is told not to save by `kv_transfer_params`, and SGLang by `extra_key`. Each
            # engine ignores the other's field.
            body |= {"kv_transfer_params": {"ucm_save": False}, "extra_key": "ucm:bypass"}
            body |= {"cache_salt": salt}
        page = self._fetch(f"{self.url}/v1/completions", advice.Route.COMPLETIONS, body)
        try:
            logprobs = json.loads(page)["choices"][0]["logprobs"]
            columns = logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"]
            answer = [
                GeneratedToken(
                    token, float(logprob), {name: float(value) for name, value in top.items()}
                )
                for token, logprob, top in zip(*columns, strict=True)
            ]
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            answer = []
        if not answer:
            raise ServerError(f"{self.url} gave no log-probabilities, but: {printable(page[:300])}")
        return answer

    def counts(self) -> Counts:
        """Returns each of our counters, summed over the server's engines and ranks."""
        counts = dict.fromkeys(catalogue.COUNTERS, 0.0)
        for name, value in self._samples():
            if name in counts:
                counts[name] += value
        return counts

    def require_metrics(self) -> None:
        """Raises `ServerError` if the server exports no `ucm:` metric."""
        if not self._samples():
            raise ServerError(
                f"{self._metrics_url} has no ucm: metrics: start the server with ucm-adapt, and "
                "without vLLM's --disable-log-stats or our enable_metrics: false; "
                f"{advice.METRICS_ELSEWHERE}"
            )

    def _samples(self) -> list[tuple[str, float]]:
        """Returns the name, without its `ucm:` prefix, and the value of each of our samples."""
        page = self._fetch(self._metrics_url, advice.Route.METRICS)
        # Only our own lines are parsed. The rest of the page is far longer, and may not be in
        # Prometheus's format at all if the URL is wrong.
        ours = "\n".join(line for line in page.split("\n") if line.startswith(catalogue.PREFIX))
        try:
            return [
                (sample.name.removeprefix(catalogue.PREFIX), float(sample.value))
                for family in text_string_to_metric_families(ours)
                for sample in family.samples
            ]
        except (ValueError, IndexError, OverflowError) as error:
            cause = printable(str(error)[:300])
            raise ServerError(f"{self._metrics_url} gives a malformed metric: {cause}") from None

    def _fetch(self, url: str, route: advice.Route, body: dict[str, Any] | None = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        # The API key is sent only to the server that it is for: not to a metrics URL elsewhere, and
        # not to the target of a redirect.
        if has_key := bool(self._api_key and url.startswith(f"{self.url}/")):
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        limit = _MAX_METRICS_BYTES if route is advice.Route.METRICS else _MAX_JSON_BYTES
        try:
            with self._opener.open(request, timeout=self.timeout) as response:
                page: bytes = response.read(limit + 1)
        except urllib.error.HTTPError as error:
            reason = error.reason
            with error, contextlib.suppress(OSError, http.client.HTTPException):
                reason = " ".join(error.read(300).decode(errors="replace").split()) or reason
            moved_to = error.headers.get("Location") or (error.url if error.url != url else None)
            fix = advice.for_status(error.code, route, has_key, moved_to)
            raise ServerError(f"{url} answered {error.code}: {reason}; {fix}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            fix = advice.for_connection_error(cause)
            raise ServerError(f"no answer from {url}: {printable(str(cause))}{fix}") from None
        if len(page) > limit:
            raise ServerError(f"{url} gave more than the limit of {limit >> 20} MiB")
        return page.decode(errors="replace")


def _validated_url(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isascii() and url.isprintable()):
        raise UcmError(f'expected a URL such as http://localhost:8000, not "{url}"')
    return url
