"""Parses the directories in a setting or on a command line, and rejects URLs and addresses."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable

from ucm_adapt.errors import ConfigError
from ucm_adapt.inputs import url_scheme

MAX_DIRECTORIES = 256

# A server's address, such as "10.0.0.1:/export", "nas.example.com:/export" or "master:50051".
_ADDRESS = re.compile(r"[\w-]+(?:\.[\w-]+)+:/[^:]*|[\w.-]+:[0-9]{2,5}")
_MOONCAKE = 'set store_pipeline: "Mooncake" and give master_server_address'
# What to do in place of a URL, by its scheme.
_ADVICE_BY_SCHEME = {
    "file": "write the path without file://",
    **dict.fromkeys(
        ("mooncake", "mooncakestore", "etcd", "k8s"), f"for a Mooncake cluster, {_MOONCAKE}"
    ),
    **dict.fromkeys(
        ("redis", "rediss", "redis-sentinel", "valkey", "lm", "infinistore", "tcp", "grpc"),
        f"the only store that is reached by address is Mooncake: {_MOONCAKE}",
    ),
}
_MOUNT = "mount that storage, and give the directory that it is mounted on"


class NotADirectoryNameError(ConfigError):
    """A URL or an address was given. The catcher puts the setting's name before the message."""


def require_local(text: str) -> None:
    """Reject a URL, which as a relative path would be reported as missing, or even be created."""
    if scheme := url_scheme(text):
        advice = _ADVICE_BY_SCHEME.get(scheme, f"{_MOUNT}; or for a Mooncake cluster, {_MOONCAKE}")
        raise NotADirectoryNameError(f"takes a directory, not a URL ({scheme}://...): {advice}")


def split(text: str) -> list[str]:
    """Split "/mnt/a:/mnt/b" into its paths. Rejects a URL or an address, which has a colon too."""
    parts = text.split(":", MAX_DIRECTORIES)
    for part, following in itertools.pairwise(parts):
        require_local(f"{part}:{following}")
    if _ADDRESS.fullmatch(text) and not os.path.isdir(parts[0]):
        advice = _MOUNT if "/" in text else f"for a Mooncake cluster, {_MOONCAKE}"
        raise NotADirectoryNameError(f"takes a directory, not a server's address: {advice}")
    return parts


def from_arguments(arguments: Iterable[str], name: str = "DIR") -> list[str]:
    """The directories that command-line arguments name. Errors call the arguments `name`.

    An argument that exists is one directory, even if it has a colon. Any other is split on ":", as
    `storage_backends` is.
    """
    paths: list[str] = []
    for text in arguments:
        try:
            parts = [text] if os.path.exists(text) else split(text)
        except NotADirectoryNameError as error:
            raise ConfigError(f"{name}, like storage_backends, {error}") from None
        if not all(parts):
            raise ConfigError(f'{name} must be directories joined by ":", not "{text}"')
        paths += map(os.path.expanduser, parts)
    return paths
