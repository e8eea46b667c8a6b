"""Reads a trace in Mooncake's format, and cuts the slice that the benchmark serves."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.fleet.hardware import MAX_TOKENS
from benchmarks.fleet.requests import Arrival
from ucm_adapt import inputs
from ucm_adapt.tools.bench.workload import BenchError

ID_TOKENS = 512


class Record(NamedTuple):
    """A request. Each of its `ids` stands for `ID_TOKENS` tokens and for all that precede them."""

    ids: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int

    def arrival(self, at_s: float) -> Arrival:
        tokens = itertools.chain.from_iterable([each] * ID_TOKENS for each in self.ids)
        return Arrival(at_s, list(tokens)[: self.prompt_tokens], self.new_tokens)

    @property
    def whole_ids(self) -> tuple[int, ...]:
        return self.ids[: self.prompt_tokens // ID_TOKENS]


@dataclass(frozen=True)
class Slice:
    """The `requests` that are served, and the `earlier` ones that have been stored."""

    earlier: Sequence[Record]
    requests: Sequence[Record]

    def arrivals(self, per_s: float) -> list[Arrival]:
        """Returns the requests in their order, at the same random times in every run."""
        generator = random.Random(0)
        span_s = len(self.requests) / per_s
        times = sorted(generator.uniform(0, span_s) for _ in self.requests)
        return [each.arrival(at_s) for each, at_s in zip(self.requests, times, strict=True)]

    def head(self, count: int) -> Slice:
        return Slice(self.earlier, self.requests[:count])

    def trimmed(self) -> Slice:
        """Cuts the earlier requests down to the prefixes that a request of the slice can hit."""
        stored = {each for record in self.earlier for each in record.whole_ids}
        prefixes = {
            tuple(itertools.takewhile(stored.__contains__, record.whole_ids)): None
            for record in self.requests
        }
        return Slice(
            [Record(ids, len(ids) * ID_TOKENS, 1) for ids in prefixes if ids], self.requests
        )

    @property
    def best_hit_ratio(self) -> float:
        """The share of the prompts' tokens that a store of everything would serve."""
        stored, hits = {each for record in self.earlier for each in record.whole_ids}, 0
        for record in self.requests:
            hits += len(stored.intersection(record.whole_ids))
            stored.update(record.whole_ids)
        return hits * ID_TOKENS / sum(record.prompt_tokens for record in self.requests)


def middle_slice(path: Path, count: int) -> Slice:
    """Returns the first `count` requests of the trace's second half."""
    numbers: dict[object, int] = {}
    try:
        with inputs.open_input(path) as file:
            records = [
                _parse(f"{path}:{number}", line, numbers)
                for number, line in enumerate(file, 1)
                if line.strip()
            ]
    except OSError as error:
        raise BenchError(f'cannot read "{path}": {error.strerror}') from None
    middle = len(records) // 2
    if len(records) - middle < count:
        raise BenchError(f"{path} has {len(records)} requests, and its second half needs {count}")
    return Slice(records[:middle], records[middle : middle + count]).trimmed()


def _parse(where: str, line: bytes, numbers: dict[object, int]) -> Record:
    """`numbers` turns the trace's ids, which may be text or very large, into tokens."""
    try:
        fields = json.loads(line)
        ids = tuple(numbers.setdefault(each, len(numbers) + 1) for each in fields["hash_ids"])
        record = Record(ids, int(fields["input_length"]), max(int(fields["output_length"]), 1))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise BenchError(
            f"{where}: expected a JSON object with input_length, output_length and hash_ids "
            f"({type(error).__name__}: {error})"
        ) from None
    if len(ids) != -(-record.prompt_tokens // ID_TOKENS) or not ids:
        raise BenchError(
            f"{where}: expected an id for every {ID_TOKENS} of {record.prompt_tokens} tokens, "
            f"but hash_ids has {len(ids)}"
        )
    if record.prompt_tokens + record.new_tokens > MAX_TOKENS:
        raise BenchError(f"{where}: the request is longer than the model's {MAX_TOKENS} tokens")
    return record
