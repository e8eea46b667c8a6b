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

from ucm_adapt import inputs
from ucm_adapt.errors import UcmError
from ucm_adapt.log import logger

ID_BYTES = 8
MAX_LINE_CHARACTERS = 4 << 20
MAX_DEPTH = 32
MAX_BRACKETS = 100_000  # in a line, since an empty list takes forty times its size in memory
# Of all the files together. A recorder stops at 1 GiB by default, with some 3 million requests.
MAX_BYTES = 16 << 30
MAX_REQUESTS = 50_000_000

_MOST_BLANK_CHARACTERS = 1 << 20  # in a row
_LINES_PER_REPORT = 4096
_UNPACKERS = {".gz": "zcat", ".zst": "zstdcat", ".xz": "xzcat", ".bz2": "bzcat", ".zip": "funzip"}
_TOO_LARGE = f"the traces are larger than the limit of {MAX_BYTES >> 30} GiB; replay a part of them"
_TOO_DEEP = f"it is nested more deeply than the limit of {MAX_DEPTH} levels"


class Request(NamedTuple):
    where: str
    timestamp: float | None
    chain: bytes  # the ids of its whole blocks, which are all that engines store
    spare_ids: int  # beyond those and the id of a last, partial block


def read_chains(
    paths: Sequence[Path], block_tokens: int, progress: Callable[[float, str], None]
) -> list[bytes]:
    """Every request's chain, in order of arrival, or without timestamps in the order given."""
    chains: list[bytes] = []
    times: list[float] = []
    first_untimed = first_with_spare_ids = None
    for where, line in _lines(paths, progress):
        if len(chains) == MAX_REQUESTS:
            raise UcmError(f"{where}: there are more requests than the limit of {MAX_REQUESTS:,}")
        request = _parse(where, line, block_tokens)
        chains.append(request.chain)
        if request.timestamp is None:
            first_untimed = first_untimed or where
        else:
            times.append(request.timestamp)
        if first_untimed and times:
            raise UcmError(f"{first_untimed}: timestamp is missing, but other requests have one")
        if request.spare_ids:
            first_with_spare_ids = first_with_spare_ids or where
    if not any(chains):
        what = f"no prompt has a whole block of {block_tokens} tokens" if chains else "no requests"
        raise UcmError(f"{', '.join(map(str, paths))}: {what}")
    if first_with_spare_ids:
        logger.warning(
            "%s has more hash_ids than its prompt has blocks of %d tokens, and the rest are left "
            "out; if the trace has smaller blocks, set --block-tokens",
            *(first_with_spare_ids, block_tokens),
        )
    if not times:
        return chains
    return [chains[index] for index in sorted(range(len(times)), key=times.__getitem__)]


def _lines(
    paths: Sequence[Path], progress: Callable[[float, str], None]
) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place."""
    room = MAX_BYTES
    for path in paths:
        name, source = ("stdin", inputs.STANDARD_INPUT) if str(path) == "-" else (str(path), path)
        try:
            with inputs.open_input(source) as file:
                size, done = os.fstat(file.fileno()).st_size, 0  # a pipe has no size
                for number, line in _lines_of(file, name):
                    done += len(line)
                    if max(size, done) > room:
                        raise UcmError(f"{name}: {_TOO_LARGE}")
                    if number % _LINES_PER_REPORT == 0:
                        progress(min(done / size, 1) if size else 0, f"reading line {number}")
                    # Files that were joined can each start with a byte order mark.
                    if line := line.lstrip("\ufeff").strip():
                        yield f"{name}:{number}", line
                room -= done
        except OSError as error:
            raise UcmError(f'cannot read "{path}": {error.strerror}') from None


def _lines_of(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    # Lines have to be found before JSON can have them, so its choice of encoding is needed first.
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace") as text:
        blank = 0
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                limit = f"the limit of {MAX_LINE_CHARACTERS >> 20} MiB"
                raise UcmError(f"{name}:{number}: the line is longer than {limit}")
            blank = 0 if line.lstrip("\ufeff").strip() else blank + len(line)
            if blank > _MOST_BLANK_CHARACTERS:
                limit = f"the limit of {_MOST_BLANK_CHARACTERS >> 20} MiB"
                raise UcmError(f"{name}:{number}: there has been no request for more than {limit}")
            yield number, line


def _decode(where: str, line: str) -> object:
    brackets = line.count("[") + line.count("{")
    if brackets > MAX_BRACKETS:
        raise UcmError(f"{where}: the line has more brackets than the limit of {MAX_BRACKETS:,}")
    try:
        record = json.loads(line)
        # Few lines have enough brackets to need a look.
        if brackets <= MAX_DEPTH or not inputs.is_deeper(record, MAX_DEPTH):
            return record
        cause = _TOO_DEEP
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, column {error.colno}"
    except ValueError:
        cause = "a number has too many digits"
    except RecursionError:
        cause = _TOO_DEEP
    if line == "[":
        cause = "for an array of requests, pipe it through jq -c '.[]', and give - as the trace"
    if unpacker := _UNPACKERS.get(Path(where.rpartition(":")[0]).suffix):
        cause = f"if the file is compressed, pipe it through {unpacker}, and give - as the trace"
    raise UcmError(f"{where}: expected a JSON object on each line ({cause})")


def _parse(where: str, line: str, block_tokens: int) -> Request:
    record = _decode(where, line)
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
