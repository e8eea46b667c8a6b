"""The few file operations of start-up. None waits long: a silent mount means a degraded start."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import TypeVar

from ucm_adapt.errors import ConfigError
from ucm_adapt.log import logger
from ucm_adapt.store.config import StoreConfig

TOP = "ucm-adapt-v1"

_Result = TypeVar("_Result")


def require_directories(config: StoreConfig) -> None:
    for root, answer in _ask(config, os.stat):
        try:
            if not stat.S_ISDIR(answer.result().st_mode):
                raise ConfigError(f'{config.origin}: "{root}" is not a directory')
        except FileNotFoundError:
            raise ConfigError(
                f'{config.origin}: the directory "{root}" does not exist; create or mount it'
            ) from None
        except (NotADirectoryError, PermissionError) as error:
            raise ConfigError(f'{config.origin}: cannot use "{root}": {error.strerror}') from None
        except OSError as error:
            logger.warning("%s gives an error, so requests may miss: %s", root, error.strerror)


def write_manifest(config: StoreConfig, namespace: bytes, text: str) -> None:
    """Describe a namespace for people and tools. Nothing that serves a hit reads it."""

    def write(root: str) -> None:
        path = Path(root, TOP, namespace.hex(), "manifest.json")
        if not path.exists():
            _publish(root, path, text)

    for root, answer in _ask(config, write):
        if error := answer.exception():
            logger.warning("cannot write the namespace's manifest in %s: %s", root, error)


def leave_marks(config: StoreConfig) -> dict[str, str]:
    """Leave a file in each directory, for `collect_marks`. Returns its name, by directory."""
    name = f"mark-{secrets.token_hex(16)}"
    marks = {}
    for root, answer in _ask(config, lambda root: _publish(root, Path(root, TOP, name), "")):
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
    config: StoreConfig, call: Callable[[str], _Result]
) -> Iterator[tuple[str, futures.Future[_Result]]]:
    """Run `call` on every directory at once, and yield the answers that come in time."""

    def run(root: str, answer: futures.Future[_Result]) -> None:
        try:
            answer.set_result(call(root))
        except OSError as error:
            answer.set_exception(error)

    answers = {root: futures.Future[_Result]() for root in config.storage_backends}
    for root, answer in answers.items():
        # An executor would join a stuck thread when the process exits.
        threading.Thread(target=run, args=(root, answer), daemon=True).start()
    futures.wait(answers.values(), config.store_health.health_check_timeout_s)
    for root, answer in answers.items():
        if answer.done():
            yield root, answer
        else:
            logger.warning("%s is not answering; requests will miss until it does", root)


def _publish(root: str, path: Path, text: str) -> None:
    """Write a small file as the native store writes a block: whole, and open to the group."""
    for below in reversed(path.relative_to(root).parents[:-1]):
        with contextlib.suppress(FileExistsError):
            Path(root, below).mkdir()
            _share_with_group(Path(root, below), 0o2770)
    temporary = path.with_name(f".tmp-{secrets.token_hex(16)}")
    try:
        temporary.write_text(text, encoding="utf-8")
        _share_with_group(temporary, 0o660)
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def _share_with_group(path: Path, mode: int) -> None:
    try:
        path.chmod(mode)
    except OSError as error:
        logger.warning("other users may be unable to share this store: %s", error)
