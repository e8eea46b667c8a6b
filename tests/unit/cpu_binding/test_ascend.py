"""Our patch of vllm-ascend's binding, on a fake. The real package is only checked statically."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.unit.check.synthetic import write
from ucm_adapt.compat import matrix

FAKE_BINDING = """
import os

class CpuAlloc:
    def __init__(self, cpus):
        self.cpus = cpus
        self.cpu_node: dict[int, int] = dict.fromkeys(cpus, 0)

    def bind_threads(self) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), self.cpus)
"""
PROGRAM = """
import json, pathlib, sys
from tests.unit.cpu_binding.hosts import on_two_cpus, placements
from ucm_adapt import plugin
from ucm_adapt.store import Partition, Store, StoreConfig
plugin.vllm()
from vllm_ascend.cpu_binding import CpuAlloc
with on_two_cpus(pathlib.Path(sys.argv[1])) as cpus, Store(StoreConfig([sys.argv[1]])) as store:
    store.lookup(Partition(bytes(16)), [bytes(32)]).wait()
    CpuAlloc(cpus).bind_threads()
    print(json.dumps([cpus, *map(list, placements())]))
"""


@pytest.mark.parametrize("switch", ["1", "0"])
def test_the_plugin_splits_the_cores_that_vllm_ascend_gave_a_rank(tmp_path, switch):
    write(tmp_path, {"vllm_ascend/__init__.py": "", "vllm_ascend/cpu_binding.py": FAKE_BINDING})
    for name, engine in matrix.load().items():
        stated = f"Name: {name.replace('_', '-')}\nVersion: {engine.releases[-1]}"
        write(tmp_path, {f"{name}-1.dist-info/METADATA": stated})
    env = {"ENABLE_UCM_PATCH": "1", "VLLM_CPU_AFFINITY": switch, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path],
        cwd=Path(__file__).parents[3],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "is untested; by the static check, it fits" in result.stderr
    cpus, *placed = json.loads(result.stdout)
    assert placed == ([[cpus[:1]], [cpus[1:]]] if switch == "1" else [[cpus], [cpus]])
