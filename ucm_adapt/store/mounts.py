"""The few file operations of start-up. None waits long: a silent mount means a degraded start."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import stat
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import TypeVar

from ucm_adapt.config import StoreConfig
from ucm_adapt.errors import ConfigError
from ucm_adapt.log import logger
from ucm_adapt.store import _native, manifests, names
from ucm_adapt.store.names import MANIFEST
from ucm_adapt.store.names import TOP as TOP

# For the line about a near match, which comes later if it takes longer.
_COMPARE_S = 0.1
_MANIFEST_READERS = 16  # for each directory, since each read is a round trip on a network mount
_SILENT = "%s is not answering; requests will miss until it does"
_SLOW_MANIFESTS = (
    "not all the manifests in %s were read within health_check_timeout_s, so this server may "
    "overlook a namespace that it could have joined; raise that setting, or prune unused namespaces"
)

_Result = TypeVar("_Result")


def require_directories(config: StoreConfig) -> None:
    origins = dict.fromkeys(config.storage_backends, config.origin)
    if config.lessons_root:
        origins.setdefault(config.lessons_root, "cache_policy_directory")
    for root, answer in _ask(config, os.stat, list(origins)):
        try:
            if not stat.S_ISDIR(answer.result().st_mode):
                raise ConfigError(f'{origins[root]}: "{root}" is not a directory')
        except FileNotFoundError:
            raise ConfigError(
                f'{origins[root]}: the directory "{root}" does not exist; create or mount it'
            ) from None
        except (NotADirectoryError, PermissionError) as error:
            raise ConfigError(f'{origins[root]}: cannot use "{root}": {error.strerror}') from None
        except OSError as error:
            logger.warning("%s gives an error, so requests may miss: %s", root, error.strerror)


def write_manifest(config: StoreConfig, namespace: bytes, text: str) -> None:
    """Describe a namespace for people, tools and later starts. No request reads it.

    If the namespace is new beside one that nearly matches, log what keeps them apart.
    """

    def write(root: str) -> bool:
        """Returns whether the namespace is new here."""
        path = Path(root, TOP, namespace.hex(), MANIFEST)
        if is_new := not path.exists():
            publish(root, path, text.encode())
        return is_new

    answered = {}
    for root, answer in _ask(config, write):
        if error := answer.exception():
            logger.warning("cannot write the namespace's manifest in %s: %s", root, error)
        # On a read-only mount, a namespace that is not there yet will never hit.
        answered[root] = bool(error) or answer.result()
    if answered and all(answered.values()):
        arguments = (min(answered), namespace.hex(), text)
        thread = threading.Thread(target=manifests.log_near_match, args=arguments, daemon=True)
        thread.start()
        thread.join(_COMPARE_S)


def read_manifests(config: StoreConfig, unless_stored: bytes) -> list[manifests.Manifest]:
    """All that can be read in time, or none if the namespace `unless_stored` has a manifest."""
    own = Path(TOP, unless_stored.hex(), MANIFEST)
    roots = []
    for root, has_own in _ask(config, lambda root: (root / own).exists()):
        if error := has_own.exception():
            logger.warning("cannot look for the namespace's manifest in %s: %s", root, error)
        elif has_own.result():
            return []
        else:
            roots.append(root)
    if not roots:
        return []
    found: list[manifests.Manifest] = []
    given_up = threading.Event()
    read = functools.partial(_read_manifests_into, found, given_up)
    for root, answer in _ask(config, read, roots, _SLOW_MANIFESTS):
        if error := answer.exception():
            logger.warning("cannot list the namespaces in %s: %s", root, error)
    given_up.set()
    return found.copy()  # a late reader may still add to it


def _read_manifests_into(
    found: list[manifests.Manifest], given_up: threading.Event, root: str
) -> None:
    waiting = deque(names.directories(Path(root, TOP), names.NAMESPACE))

    def read() -> None:
        while not given_up.is_set():
            try:
                directory = waiting.popleft()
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


def leave_marks(config: StoreConfig) -> dict[str, str]:
    """Leave a file in each directory, for `collect_marks`. Returns its name, by directory."""
    name = f"mark-{secrets.token_hex(16)}"
    marks = {}
    for root, answer in _ask(config, lambda root: publish(root, Path(root, TOP, name), b"")):
        if error := answer.exception():
            logger.warning("cannot write to %s, so it can only serve hits: %s", root, error)
        else:
            marks[root] = name
    return marks


def collect_marks(config: StoreConfig, marks: Mapping[str, str]) -> list[str]:
    """Remove another process's marks. Returns the directories in which we do not see them."""

    def collect(root: str) -> None:
        if root in marks:
            Path(root, TOP, marks[root]).unlink()

    unseen = [root for root in marks if root not in config.storage_backends]
    for root, answer in _ask(config, collect):
        if isinstance(error := answer.exception(), FileNotFoundError):
            unseen.append(root)
        elif error:
            logger.warning("cannot remove a start-up mark from %s: %s", root, error)
    return unseen


def _ask(
    config: StoreConfig,
    call: Callable[[str], _Result],
    roots: Sequence[str] = (),
    if_late: str = _SILENT,
) -> Iterator[tuple[str, futures.Future[_Result]]]:
    """Run `call` on every directory at once, and yield the answers that come in time."""

    def run(root: str, answer: futures.Future[_Result]) -> None:
        try:
            answer.set_result(call(root))
        except OSError as error:
            answer.set_exception(error)

    answers = {root: futures.Future[_Result]() for root in roots or config.storage_backends}
    for root, answer in answers.items():
        # An executor would join a stuck thread when the process exits.
        threading.Thread(target=run, args=(root, answer), daemon=True).start()
    futures.wait(answers.values(), config.store_health.health_check_timeout_s)
    for root, answer in answers.items():
        if answer.done():
            yield root, answer
        else:
            logger.warning(if_late, root)


def watch(root: str) -> _native.Mount:
    """While the result is kept, `publish` tells the mount that is there now from the disk beneath.

    An open store does the same for its `storage_backends`.
    """
    return _native.Mount(os.fsencode(root))


def publish(root: str, path: Path, data: bytes) -> None:
    """Write a small file as the native store writes a block: whole, and open to the group."""
    target = path.relative_to(root)
    temporary = target.with_name(f".tmp-{secrets.token_hex(16)}")
    # Through a descriptor, which stays with the mount even if that goes meanwhile.
    top = watch(root).open()
    try:
        for below in reversed(target.parents[:-1]):
            with contextlib.suppress(FileExistsError):
                os.mkdir(below, dir_fd=top)
                _share_with_group(top, below, 0o2770)
        try:
            with open(temporary, "wb", opener=functools.partial(_create, top)) as file:
                file.write(data)
            _share_with_group(top, temporary, 0o660)
            os.rename(temporary, target, src_dir_fd=top, dst_dir_fd=top)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=top)
    finally:
        os.close(top)


def _create(top: int, name: str, flags: int) -> int:
    return os.open(name, flags, 0o600, dir_fd=top)


def _share_with_group(top: int, name: Path, mode: int) -> None:
    try:
        os.chmod(name, mode, dir_fd=top)
    except OSError as error:
        logger.warning("other users may be unable to share this store: %s", error)
