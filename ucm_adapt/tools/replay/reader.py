"""Reads traces in Mooncake's format, which is also what `ucm_adapt.traces` records.

A trace has one JSON object on each line, with `input_length`, `hash_ids` and perhaps `timestamp`.
It is a user's file, so every quantity that could exhaust memory or time has a limit.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ucm_adapt import inputs
from ucm_adapt.errors import UcmError
from ucm_adapt.log import logger
from ucm_adapt.tools.output.progress import Progress

ID_BYTES = 8
MAX_LINE_CHARACTERS = 4 << 20
MAX_DEPTH = 32
# The brackets in one line are limited because a parsed empty list takes forty times the memory of
# its text.
MAX_BRACKETS = 100_000
# These two limits are for all the files together. For comparison, a recorder stops at 1 GiB by
# default, which is about 3 million requests.
MAX_BYTES = 16 << 30
MAX_REQUESTS = 50_000_000

# The limit on consecutive blank lines, which ends an endless stream of them.
_MAX_BLANK_CHARACTERS = 1 << 20
_LINES_PER_REPORT = 4096
_DECOMPRESSORS = {
    ".gz": "zcat",
    ".zst": "zstdcat",
    ".xz": "xzcat",
    ".bz2": "bzcat",
    ".zip": "funzip",
}
_TOO_LARGE = f"the traces are larger than the limit of {MAX_BYTES >> 30} GiB; replay a part of them"
_TOO_DEEP = f"it is nested more deeply than the limit of {MAX_DEPTH} levels"


class Request(NamedTuple):
    """One line of a trace. `where` is its file and line number."""

    where: str
    timestamp: float | None
    # The packed ids of the prompt's whole blocks. An engine stores no partial block.
    chain: bytes
    # The number of further ids, apart from that of a partial last block. Such ids suggest that the
    # trace's blocks are smaller than `--block-tokens` says.
    spare_ids: int


def read_chains(paths: Sequence[Path], block_tokens: int, progress: Progress) -> list[bytes]:
    """Returns each request's chain: the ids of its whole blocks, packed in `ID_BYTES` each.

    The requests of all files are merged by timestamp. If none has a timestamp, they keep the order
    in which they were given.
    """
    chains: list[bytes] = []
    times: list[float] = []
    first_untimed = first_with_spare_ids = None
    for where, line in _non_blank_lines(paths, progress):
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
            first_with_spare_ids,
            block_tokens,
        )
    if not times:
        return chains
    return [chains[index] for index in sorted(range(len(times)), key=times.__getitem__)]


def _non_blank_lines(paths: Sequence[Path], progress: Progress) -> Iterator[tuple[str, str]]:
    """Yields the location, such as `trace.jsonl:3`, and the text of each line that is not blank."""
    bytes_left = MAX_BYTES
    for path in paths:
        name, source = ("stdin", inputs.STANDARD_INPUT) if str(path) == "-" else (str(path), path)
        try:
            with inputs.open_input(source) as file:
                # The size of a pipe is 0.
                size, done = os.fstat(file.fileno()).st_size, 0
                for number, line in _numbered_lines(file, name):
                    done += len(line)
                    if max(size, done) > bytes_left:
                        raise UcmError(f"{name}: {_TOO_LARGE}")
                    if number % _LINES_PER_REPORT == 0:
                        progress(min(done / size, 1) if size else 0, f"reading line {number}")
                    # If files were concatenated, a byte order mark can start any line.
                    if line := line.lstrip("\ufeff").strip():
                        yield f"{name}:{number}", line
                bytes_left -= done
        except OSError as error:
            raise UcmError(f'cannot read "{path}": {error.strerror}') from None


def _numbered_lines(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    # The file has to be decoded before it can be split into lines, so the encoding that `json`
    # would choose is detected here from the first four bytes.
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace") as text:
        blank = 0
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                limit = f"the limit of {MAX_LINE_CHARACTERS >> 20} MiB"
                raise UcmError(f"{name}:{number}: the line is longer than {limit}")
            blank = 0 if line.lstrip("\ufeff").strip() else blank + len(line)
            if blank > _MAX_BLANK_CHARACTERS:
                limit = f"the limit of {_MAX_BLANK_CHARACTERS >> 20} MiB"
                raise UcmError(f"{name}:{number}: there has been no request for more than {limit}")
            yield number, line


def _decode(where: str, line: str) -> object:
    """Parses a line as JSON, or raises an error that suggests the likely cause."""
    brackets = line.count("[") + line.count("{")
    if brackets > MAX_BRACKETS:
        raise UcmError(f"{where}: the line has more brackets than the limit of {MAX_BRACKETS:,}")
    try:
        record = json.loads(line)
        # A line cannot nest more deeply than it has brackets, so most lines skip the walk.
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
    if decompressor := _DECOMPRESSORS.get(Path(where.rpartition(":")[0]).suffix):
        cause = (
            f"if the file is compressed, pipe it through {decompressor}, and give - as the trace"
        )
    raise UcmError(f"{where}: expected a JSON object on each line ({cause})")


def _parse(where: str, line: str, block_tokens: int) -> Request:
    """Validates the fields of one line, and returns its request."""
    record = _decode(where, line)
    if not isinstance(record, dict):
        raise UcmError(f"{where}: expected a JSON object on each line, not {line[:40]}")

    def field_error(key: str, expected: str) -> UcmError:
        if key not in record:
            return UcmError(f"{where}: {key} is missing")
        return UcmError(f"{where}: {key} must be {expected}, not {json.dumps(record[key])[:40]}")

    tokens, ids, time = (record.get(key) for key in ("input_length", "hash_ids", "timestamp"))
    if isinstance(tokens, float) and tokens.is_integer():
        tokens = int(tokens)
    if type(tokens) is not int or tokens < 0:
        raise field_error("input_length", "a number of tokens")
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise field_error("hash_ids", "a list of whole numbers or strings")
    if time is not None and (type(time) not in (int, float) or not abs(time) < math.inf):
        raise field_error("timestamp", "a number")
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
        return array("Q", map(_to_64_bits, ids)).tobytes()


def _to_64_bits(block: int | str) -> int:
    """Hashes an id that is negative, wider than 64 bits or text, as other recorders write them."""
    if isinstance(block, int) and 0 <= block < 1 << 8 * ID_BYTES:
        return block
    digest = hashlib.blake2b(ascii(block).encode(), digest_size=ID_BYTES).digest()
    return int.from_bytes(digest, "little")
