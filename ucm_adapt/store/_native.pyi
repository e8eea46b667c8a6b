from collections.abc import Sequence

_Partition = tuple[bytes, int, int]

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
    ) -> None: ...

class Faults:
    """Makes a store's file operations fail, dawdle or hang. docs/store.md lists them."""

    def inject(
        self, operation: str, *, error: int = 0, delay_ms: int = 0, hang: bool = False
    ) -> None: ...
    def heal(self) -> None: ...
    def calls(self, operation: str, /) -> int: ...

class Store:
    def __init__(
        self,
        *,
        roots: Sequence[bytes],
        direct_io: bool,
        transfer_threads: int,
        lookup_threads: int,
        max_queued_blocks: int,
        buffer_bytes: int,
        probe_interval_ms: int,
        probe_timeout_ms: int,
        faults: Faults | None,
    ) -> None: ...
    def prepare(self, memory: Memory, /) -> None: ...
    def lookup(
        self,
        partitions: Sequence[_Partition],
        hashes: Sequence[bytes],
        prefix: bool,
        timeout: float,
        /,
    ) -> Task: ...
    def load(
        self,
        partition: _Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        first_part: int,
        end_part: int,
        timeout: float,
        stream: int,
        /,
    ) -> Task: ...
    def dump(
        self,
        partition: _Partition,
        hashes: Sequence[bytes],
        memory: Memory,
        slots: Sequence[int],
        timeout: float,
        stream: int,
        /,
    ) -> Task: ...
    def health(self) -> tuple[int, str]: ...
    def take_notices(self) -> list[str]: ...
    def close(self, drain: float, /) -> None: ...
