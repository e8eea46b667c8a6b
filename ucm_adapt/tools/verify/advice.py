"""Tells the user what to do when a server refuses a request, or does not answer."""

from __future__ import annotations

import socket
import ssl
from enum import Enum, auto
from http import HTTPStatus

METRICS_ELSEWHERE = "behind a router, name the engine's own page with --metrics-url"


class Route(Enum):
    """The kind of request that failed. The same status has other causes on other routes."""

    HEALTH = auto()
    MODELS = auto()
    COMPLETIONS = auto()
    METRICS = auto()


_BASE_URL = "give the engine's address without a path, such as http://localhost:8000"
_NOT_FOUND = {
    Route.METRICS: f"start SGLang with --enable-metrics, or {METRICS_ELSEWHERE}",
    Route.MODELS: f"{_BASE_URL}, or if it lists no models, give --model",
    Route.COMPLETIONS: f"give a --model that it serves and that generates text, and {_BASE_URL}",
}
_TOO_LONG = "if the prompts are too long for it, lower --prompt-tokens"
_REFUSED_PROMPT = (
    f"{_TOO_LONG}; it also has to take token ids, cache_salt and 5 log-probabilities, which a "
    "router or vLLM's --max-logprobs may prevent"
)
_NOT_READY = "the engine is starting, overloaded or down: see its log, and try again"
_BY_STATUS: dict[int, str] = {
    HTTPStatus.PROXY_AUTHENTICATION_REQUIRED: "a proxy is in the way: add the host to no_proxy",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: _TOO_LONG,
    HTTPStatus.TOO_MANY_REQUESTS: "it limits requests: use a drained server, or lower --prompts",
    HTTPStatus.BAD_GATEWAY: f"a router or a proxy (see no_proxy) answered, so {_NOT_READY}",
    HTTPStatus.SERVICE_UNAVAILABLE: _NOT_READY,
    **dict.fromkeys(
        (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.GATEWAY_TIMEOUT),
        "a router or a proxy gave up waiting: give the engine's own URL, or lower --prompt-tokens",
    ),
}


def for_status(status: int, route: Route, sent_key: bool, moved_to: str | None) -> str:
    """Returns the advice for an HTTP error. `moved_to` is where a redirect pointed, if any."""
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        if sent_key:
            return "give --api-key or set OPENAI_API_KEY to the key that the server was given"
        if route is Route.METRICS:
            return "give --api-key, which goes only to URL, or a --metrics-url that needs none"
        return "give --api-key or set OPENAI_API_KEY"
    # urllib turns a redirected POST into a GET, or does not follow it at all. So a redirect
    # explains any error of a completion.
    if moved_to and (route is Route.COMPLETIONS or status < HTTPStatus.BAD_REQUEST):
        return f"it sends us on to {moved_to}, so give that server's URL"
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED):
        return _NOT_FOUND.get(route, _BASE_URL)
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "the server's log says why"
    if route is Route.COMPLETIONS:
        return _REFUSED_PROMPT
    return METRICS_ELSEWHERE if route is Route.METRICS else _BASE_URL


def for_connection_error(cause: object) -> str:
    """Returns the advice for a request that got no answer, starting with `; `, or else ""."""
    if isinstance(cause, ConnectionRefusedError):
        return "; check its --host and --port, and that it has finished starting"
    if isinstance(cause, TimeoutError):
        return "; raise --timeout if it is only slow"
    if isinstance(cause, socket.gaierror):
        return "; check the host's name"
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "; name its authority's certificate in SSL_CERT_FILE"
    if isinstance(cause, ssl.SSLError):
        return "; an engine speaks http:// unless it was given a certificate"
    return ""
