"""Builds and loads the stand-in CUDA driver of store/tests/devices/cuda/stand_in."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

STORE = Path(__file__).parents[2] / "store"


@functools.cache
def driver():
    """Build the stand-in, and load it under the real driver's name so that the store finds it."""
    (header,) = (f for f in metadata.files("nvidia-cuda-runtime") if f.name == "cuda.h")
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "libcuda.so.1")
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-o", library]
        command += ["-Wl,-soname,libcuda.so.1", "-I", STORE / "src", "-I", header.locate().parent]
        subprocess.run([*command, STORE / "tests/devices/cuda/stand_in/driver.cc"], check=True)
        loaded = ctypes.CDLL(str(library))
    address, size = ctypes.c_void_p, ctypes.c_size_t
    loaded.StandInAllocate.argtypes, loaded.StandInAllocate.restype = [size], address
    loaded.StandInPeek.argtypes, loaded.StandInPeek.restype = [address], address
    loaded.StandInCompute.argtypes = [address, ctypes.c_char_p, size]
    loaded.StandInAdopt.argtypes = [address, size]
    loaded.StandInLimitPinning.argtypes = [size, size]
    loaded.StandInFunctions.restype = ctypes.c_char_p
    loaded.StandInViolation.restype = ctypes.c_char_p
    return loaded


def each_call():
    """Every function that the store asks the driver for.

    The names are read from the source, so that collecting tests does not build the stand-in.
    """
    source = (STORE / "src/devices/cuda/driver.cc").read_text()
    return [
        "cuGetProcAddress",
        *sorted(set(re.findall(r'(?:RESOLVE\(|, ")(cu[A-Z]\w+)\b(?<!_v2)', source))),
    ]


def says_so(call, warnings):
    """Whether the warnings name a driver call that was made to fail.

    A call that was never made, or that only frees something, needs no warning.
    """
    only_frees = re.search("Destroy|Free|Release|Un(load|map|register)|Pop|GetErrorName", call)
    named = "the CUDA driver has no" if call == "cuGetProcAddress" else f"{call} failed"
    unused = driver().StandInCalls(call.encode()) == 0
    return bool(only_frees) or unused or any(named in warning for warning in warnings)


class StandInBuffer:
    """The buffer that `Conformance` asks for, in the stand-in's device memory."""

    stream = 0

    def __init__(self, size):
        self.address = driver().StandInAllocate(size)
        self.bytes = (ctypes.c_char * size).from_address(driver().StandInPeek(self.address))

    def compute(self, data):
        driver().StandInCompute(self.address, data, len(data))

    def read(self):
        return self.bytes.raw
