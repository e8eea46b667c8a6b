from collections.abc import Callable, Sequence

from ucm_adapt.store.config import StoreConfig

_Partition = tuple[bytes, int, int]
_Use = tuple[int, int]

def place_threads(cpus: Sequence[int], /) -> None: ...
def place_buffers(node: int | None) -> None: ...
def time_checksum(data: bytes, rounds: int, /) -> float: ...
def time_codec(
    data: bytes, part_size: int, element_size: int, rounds: int, /
) -> tuple[int, float, float]: ...
def check_block(
    file: bytes, namespace: bytes, hash: bytes, group: int, shard: int, /
) -> tuple[int, str]: ...

class Trace:
    def append(self, ids: bytes, /) -> None: ...
    def hits(self, policy: str, capacity: int, progress: Callable[[int], None], /) -> int: ...

class Lessons:
    def restore(self, snapshot: bytes, /) -> bool: ...
    def take_snapshot(self) -> bytes: ...

class Task:
    def done(self) -> bool: ...
    def released(self) -> bool: ...
    def cancel(self) -> None: ...
    def wait(self, seconds: float, /) -> bool: ...
    def outcomes(self) -> bytes: ...
    def error(self) -> str: ...
    def elapsed(self) -> float: ...

class Device:
    def describe(self) -> str: ...

def host_device() -> Device: ...
def cuda_device(ordinal: int, streams: int, copy: int, /) -> Device: ...

class Memory:
    def __init__(
        self,
        parts: Sequence[Sequence[tuple[int, int, int]]],
        slots: int,
        owner: object,
        device: Device,
        element_size: int,
    ) -> None: ...

class Faults:
    """Makes a store's file operations fail, dawdle or hang. docs/store.md lists them."""

    def inject(
        self, operation: str, *, error: int = 0, delay_ms: int = 0, hang: bool = False
    ) -> None: ...
    def heal(self) -> None: ...
    def calls(self, operation: str, /) -> int: ...

class Agents:
    def __init__(
        self,
        name: str,
        caller: Sequence[bytes],
        lender: Sequence[bytes],
        environment: Sequence[bytes],
        probe_timeout: float,
        call_timeout: float,
    ) -> None: ...
    def await_start(self, patience: float, /) -> str: ...

class Store:
    def __init__(
        self,
        config: StoreConfig,
        roots: Sequence[bytes],
        cache_bytes: int,
        faults: Faults | None,
        mooncake: Agents | None = None,
        lessons: Lessons | None = None,
    ) -> None: ...
    def prepare(self, memory: Memory, /) -> None: ...
    def lookup(
        self,
        partitions: Sequence[_Partition],
        hashes: Sequence[bytes],
        prefix: bool,
        timeout: float,
        fresh: bool,
        /,
    ) -> Task: ...
    def load(
        self,
        partition: _Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        use: _Use,
        timeout: float,
        stream: int,
        parts: tuple[int, int],
        /,
    ) -> Task: ...
    def dump(
        self,
        partition: _Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        use: _Use,
        timeout: float,
        stream: int,
        /,
    ) -> Task: ...
    def prefetch(
        self,
        partition: _Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        use: _Use,
        timeout: float,
        /,
    ) -> Task: ...
    def touch(self, partition: _Partition, hashes: Sequence[bytes], use: _Use, /) -> None: ...
    def clear_cache(self) -> None: ...
    def cache_changes(self) -> list[tuple[int, bytes, bool]]: ...
    def health(self) -> tuple[int, str]: ...
    def stats(self) -> dict[str, list[int]]: ...
    def take_notices(self) -> list[str]: ...
    def close(self, drain: float, /) -> None: ...
