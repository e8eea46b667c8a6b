"""The types of the private extension module, whose bindings are in store/python."""

from collections.abc import Callable, Sequence

from ucm_adapt.store.options import StoreConfig

_Partition = tuple[bytes, int, int] | tuple[bytes, int, int, bytes]
_Chunks = Sequence[bytes] | Sequence[tuple[bytes, int, int]]
_Use = tuple[int, int]

def place_threads(cpus: Sequence[int], /) -> None: ...
def place_buffers(node: int | None) -> None: ...
def time_checksum(data: bytes, rounds: int, /) -> float: ...
def time_codec(
    data: bytes, part_size: int, element_size: int, rounds: int, /
) -> tuple[int, float, float]: ...
def check_block(
    file: bytes, namespace: bytes, hash: bytes, group: int, shard: int, owner: bytes | None = None
) -> tuple[int, str]: ...

class Trace:
    """Requests for `ucm-adapt replay`, each a list of 64-bit block ids."""

    def append(self, ids: bytes, /) -> None: ...
    def hits(
        self, policy: str, capacity: int, chunk_blocks: int, progress: Callable[[int], None], /
    ) -> int: ...

class PolicyState:
    """What the learned cache policy has learned, as bytes that can be kept across restarts."""

    def restore(self, snapshot: bytes, /) -> bool: ...
    def take_snapshot(self) -> bytes: ...

class Task:
    """A lookup, load or dump. store/include/ucm/task.h states the contract."""

    def done(self) -> bool: ...
    def released(self) -> bool: ...
    def stalled(self) -> list[int]: ...
    def cancel(self) -> None: ...
    def wait(self, seconds: float, /) -> bool: ...
    def outcomes(self) -> bytes: ...
    def error(self) -> str: ...
    def elapsed(self) -> float: ...

class Fence:
    """A point in the engine's compute stream, before which no copy starts."""

class ManualFence(Fence):
    """A fence that Python opens once the engine's compute has finished."""

    def open(self, error: str, /) -> None: ...

class Device:
    """Copies bytes between the engine's KV cache and the store's buffers."""

    def describe(self) -> str: ...
    def take_notices(self) -> list[str]: ...
    def pinning(self) -> tuple[int, int]: ...
    def mark(self, stream: int, /) -> Fence: ...

class PortableDevice(Device):
    """A device whose copies are made by the Python threads that call `serve`."""

    def __init__(self, place: str, path: str, streams: int, timeout: float, /) -> None: ...
    def serve(
        self,
        staging: int,
        capacity: int,
        copy: Callable[[bool, list[tuple[int, list[int]]]], str],
        /,
    ) -> None: ...
    def close(self) -> None: ...

def host_device() -> Device: ...
def cuda_device(
    ordinal: int, streams: int, copy: int, timeout: float, page_bytes: int, /
) -> Device: ...

class Memory:
    """The layout of the engine's KV cache. A fragment is an address, a size and a stride."""

    def __init__(
        self,
        parts: Sequence[Sequence[tuple[int, int, int]]],
        slots: int,
        owner: object,
        device: Device,
        element_size: int,
        chunk_blocks: int = 1,
        block_tokens: int = 0,
        layout: str = "",
    ) -> None: ...

class Faults:
    """Makes a store's file operations fail, wait or hang. docs/store.md lists the operations."""

    def inject(
        self, operation: str, *, error: int = 0, delay_ms: int = 0, hang: bool = False
    ) -> None: ...
    def heal(self) -> None: ...
    def calls(self, operation: str, /) -> int: ...

class Agents:
    """The child processes that run Mooncake's client."""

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

class Mount:
    """Detects that a directory's mount has gone since this object was created."""

    def __init__(self, root: bytes, /) -> None: ...
    def open(self) -> int:
        """Return an `O_PATH` descriptor of the directory, or raise `OSError` if it is unmounted."""

class CollectorCounters:
    def read(self) -> list[int]: ...

class Store:
    """A pipeline of stages. store/include/ucm/store.h states the contract."""

    def __init__(
        self,
        config: StoreConfig,
        roots: Sequence[bytes],
        cache_bytes: int,
        faults: Faults | None,
        mooncake: Agents | None = None,
        policy_state: PolicyState | None = None,
    ) -> None: ...
    def prepare(self, memory: Memory, /) -> None: ...
    def lookup(
        self,
        partitions: Sequence[_Partition],
        hashes: _Chunks,
        prefix: bool,
        timeout: float,
        fresh: bool,
        /,
    ) -> Task: ...
    def lookup_prefix(
        self,
        partitions: Sequence[_Partition],
        hashes: Sequence[bytes],
        chunk_blocks: int,
        first: int,
        exact: bool,
        fresh: bool,
        timeout: float,
        /,
    ) -> Task: ...
    def load(
        self,
        partition: _Partition,
        hashes: _Chunks,
        memory: Memory,
        slots: Sequence[int],
        use: _Use,
        timeout: float,
        after: Fence,
        parts: tuple[int, int],
        /,
    ) -> Task: ...
    def dump(
        self,
        partition: _Partition,
        hashes: _Chunks,
        memory: Memory,
        slots: Sequence[int],
        use: _Use,
        timeout: float,
        after: Fence,
        write_through: bool,
        /,
    ) -> Task: ...
    def prefetch(
        self,
        partition: _Partition,
        hashes: _Chunks,
        memory: Memory,
        use: _Use,
        timeout: float,
        /,
    ) -> Task: ...
    def touch(self, partition: _Partition, hashes: _Chunks, use: _Use, /) -> None: ...
    def clear_cache(self) -> None: ...
    def cache_changes(self) -> list[tuple[int, bytes, bool]]: ...
    def health(self) -> tuple[int, str]: ...
    def stats(self) -> dict[str, list[int]]: ...
    def collector_counters(self) -> CollectorCounters: ...
    def take_notices(self) -> list[str]: ...
    def close(self, drain: float, /) -> None: ...
