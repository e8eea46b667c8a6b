"""Reads traces in Mooncake's format, which `ucm_adapt.traces` writes."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ucm_adapt.errors import UcmError
from ucm_adapt.log import logger

ID_BYTES = 8
_LINES_PER_REPORT = 4096


class Request(NamedTuple):
    where: str
    timestamp: float | None
    chain: bytes  # the ids of its whole blocks, which are all that engines store
    spare_ids: int  # beyond those and the id of a last, partial block


def read_chains(
    paths: Sequence[Path], block_tokens: int, progress: Callable[[float, str], None]
) -> list[bytes]:
    """Every request's chain, in order of arrival, or without timestamps in the order given."""
    requests = [
        _parse(where, line, block_tokens)
        for path in paths
        for where, line in _lines(path, progress)
    ]
    if not any(request.chain for request in requests):
        what = (
            f"no prompt has a whole block of {block_tokens} tokens" if requests else "no requests"
        )
        raise UcmError(f"{', '.join(map(str, paths))}: {what}")
    if odd := next((request for request in requests if request.spare_ids), None):
        logger.warning(
            "%s has more hash_ids than its prompt has blocks of %d tokens, and the rest are left "
            "out; if the trace has smaller blocks, set --block-tokens",
            *(odd.where, block_tokens),
        )
    untimed = [request for request in requests if request.timestamp is None]
    if 0 < len(untimed) < len(requests):
        raise UcmError(f"{untimed[0].where}: timestamp is missing, but other requests have one")
    return [request.chain for request in sorted(requests, key=lambda r: r.timestamp or 0)]


def _lines(path: Path, progress: Callable[[float, str], None]) -> Iterator[tuple[str, str]]:
    try:
        with path.open("rb") as file:
            size, done = os.fstat(file.fileno()).st_size, 0  # a pipe has no size
            encoding = json.detect_encoding(file.peek(4)[:4])
            for number, line in enumerate(io.TextIOWrapper(file, encoding, "replace"), 1):
                done += len(line)
                if number % _LINES_PER_REPORT == 0:
                    progress(min(done / size, 1) if size else 0, f"reading line {number}")
                # Files that were joined can each start with a byte order mark.
                if line := line.lstrip("\ufeff").strip():
                    yield f"{path}:{number}", line
    except OSError as error:
        raise UcmError(f'cannot read "{path}": {error.strerror}') from None


def _parse(where: str, line: str, block_tokens: int) -> Request:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise UcmError(f"{where}: expected a JSON object on each line ({cause})") from None
    if not isinstance(record, dict):
        raise UcmError(f"{where}: expected a JSON object on each line, not {line[:40]}")

    def wrong(key: str, expected: str) -> UcmError:
        if key not in record:
            return UcmError(f"{where}: {key} is missing")
        return UcmError(f"{where}: {key} must be {expected}, not {json.dumps(record[key])[:40]}")

    tokens, ids, time = (record.get(key) for key in ("input_length", "hash_ids", "timestamp"))
    if isinstance(tokens, float) and tokens.is_integer():
        tokens = int(tokens)
    if type(tokens) is not int or tokens < 0:
        raise wrong("input_length", "a number of tokens")
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise wrong("hash_ids", "a list of whole numbers or strings")
    if time is not None and (type(time) not in (int, float) or not abs(time) < math.inf):
        raise wrong("timestamp", "a number")
    whole, rest = divmod(tokens, block_tokens)
    if len(ids) < whole:
        raise UcmError(
            f"{where}: {tokens} tokens are {whole} blocks of {block_tokens}, but hash_ids has "
            f"{len(ids)}; set --block-tokens to the trace's block size"
        )
    return Request(where, time, _pack(ids[:whole]), max(len(ids) - whole - bool(rest), 0))


def _pack(ids: list[Any]) -> bytes:
    try:
        return array("Q", ids).tobytes()
    except (TypeError, OverflowError):
        return array("Q", map(_narrow, ids)).tobytes()


def _narrow(block: int | str) -> int:
    """Other recorders write signed or wider hashes, or text."""
    if isinstance(block, int) and 0 <= block < 1 << 8 * ID_BYTES:
        return block
    digest = hashlib.blake2b(ascii(block).encode(), digest_size=ID_BYTES).digest()
    return int.from_bytes(digest, "little")
