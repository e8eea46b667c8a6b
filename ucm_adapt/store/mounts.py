"""Sets up a server's storage directories at start-up: checks them, and finds its namespace there.

No function here waits for a directory for longer than `health_check_timeout_s`. If a mount does
not answer, the server logs a warning and starts degraded.
"""

from __future__ import annotations

import functools
import os
import stat
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ucm_adapt.errors import ConfigError
from ucm_adapt.log import logger
from ucm_adapt.store import manifests, names
from ucm_adapt.store.atomic_files import publish
from ucm_adapt.store.options import StoreConfig
from ucm_adapt.store.storage_calls import call_on_roots

# How long a start waits for the warning that compares a new namespace with the stored ones. A
# slower comparison goes on in the background, and logs its warning later.
_COMPARE_S = 0.1
# The threads for each directory. On a network mount, each read is a round trip to the server.
_MANIFEST_READERS = 16
_SLOW_MANIFESTS = (
    "not all the manifests in %s were read within health_check_timeout_s, so this server may "
    "overlook format-1 blocks that it could have read; raise that setting, or prune unused "
    "namespaces"
)


def require_directories(config: StoreConfig) -> None:
    """Raise `ConfigError` if a configured directory is missing, is a file or is forbidden.

    Any other error may be a passing fault of the mount, so it only gives a warning.
    """
    origins = dict.fromkeys(config.storage_backends, config.origin)
    if config.policy_state_root:
        origins.setdefault(config.policy_state_root, "cache_policy_directory")
    for root, status in call_on_roots(config, os.stat, list(origins)):
        try:
            if not stat.S_ISDIR(status.result().st_mode):
                raise ConfigError(f'{origins[root]}: "{root}" is not a directory')
        except FileNotFoundError:
            raise ConfigError(
                f'{origins[root]}: the directory "{root}" does not exist; create or mount it'
            ) from None
        except (NotADirectoryError, PermissionError) as error:
            raise ConfigError(f'{origins[root]}: cannot use "{root}": {error.strerror}') from None
        except OSError as error:
            logger.warning("%s gives an error, so requests may miss: %s", root, error.strerror)


def write_manifest(
    config: StoreConfig, namespace: bytes, text: str, stored_as: names.Format = names.FORMAT_1
) -> None:
    """Write a namespace's manifest in each directory that lacks it.

    People and tools read the manifest, but no request does. If the namespace is new
    and a stored one nearly matches it, a warning names the fields in which the two differ.
    """

    def write(root: str) -> bool:
        """Returns whether the namespace is new in this directory."""
        path = Path(root, stored_as.top, namespace.hex(), names.MANIFEST)
        if path.exists():
            return False
        publish(root, path, text.encode())
        return True

    is_new = {}
    for root, result in call_on_roots(config, write):
        if error := result.exception():
            logger.warning("cannot write the namespace's manifest in %s: %s", root, error)
        # A failed write counts as new. On a read-only mount such a namespace will never hit, so
        # the comparison is all the more useful.
        is_new[root] = bool(error) or result.result()
    if is_new and all(is_new.values()):
        arguments = (min(is_new), namespace.hex(), text, stored_as)
        thread = threading.Thread(target=manifests.log_near_match, args=arguments, daemon=True)
        thread.start()
        thread.join(_COMPARE_S)


def roots_without(config: StoreConfig, namespace: bytes) -> list[str]:
    """The storage directories that are known to lack this format-1 namespace."""
    directory = Path(names.FORMAT_1.top, namespace.hex())
    roots = []
    for root, status in call_on_roots(config, lambda root: os.stat(root / directory)):
        error = status.exception()
        if isinstance(error, (FileNotFoundError, NotADirectoryError)):
            roots.append(root)
        elif error:
            logger.warning("cannot look for format 1's blocks in %s: %s", root, error)
    return roots


def read_manifests(config: StoreConfig, roots: Sequence[str]) -> list[manifests.Manifest]:
    """Return every format-1 manifest in `roots` that can be read in time."""
    if not roots:
        return []
    found: list[manifests.Manifest] = []
    stop = threading.Event()
    read = functools.partial(_read_manifests_into, found, stop)
    for root, result in call_on_roots(config, read, roots, _SLOW_MANIFESTS):
        if error := result.exception():
            logger.warning("cannot list the namespaces in %s: %s", root, error)
    stop.set()
    return found.copy()  # A thread whose read was late may still append to the original.


def _read_manifests_into(found: list[manifests.Manifest], stop: threading.Event, root: str) -> None:
    """Append each manifest as it is read, so that a caller that times out keeps what came."""
    unread = deque(names.directories(Path(root, names.FORMAT_1.top), names.NAMESPACE))

    def read() -> None:
        while not stop.is_set():
            try:
                directory = unread.popleft()
            except IndexError:
                return
            try:
                found.append(manifests.Manifest.read(directory))
            except ValueError as error:
                logger.debug("cannot join %s: %s", directory, error)

    readers = [threading.Thread(target=read, daemon=True) for _ in range(_MANIFEST_READERS)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
