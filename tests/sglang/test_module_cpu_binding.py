"""CPU binding of a real scheduler's threads, on two CPUs that a fake topology calls two cores."""

import os
from pathlib import Path

import psutil

from tests.cpu_engines.sglang_server import Server, backend
from tests.scenarios.asking import BLOCK, hit, save, three_blocks
from tests.unit.cpu_binding.hosts import write_host

SITECUSTOMIZE = """\
import os, pathlib
from ucm_adapt.cpu_binding import topology
topology.ROOT = pathlib.Path({root!r})
os.sched_setaffinity(0, {cpus})
"""


def placements(server):
    """Returns the distinct CPU sets of the scheduler's own threads, and those of the store's."""
    everyone = psutil.Process(server.pid).children(recursive=True)
    (scheduler,) = (process for process in everyone if "scheduler" in process.cmdline()[0])
    found = {False: set(), True: set()}
    for task in Path(f"/proc/{scheduler.pid}/task").iterdir():
        is_ours = (task / "comm").read_text().startswith("ucm-")
        found[is_ours].add(tuple(sorted(os.sched_getaffinity(int(task.name)))))
    return found[False], found[True]


def test_store_threads_get_cores_of_their_own(model, store, tmp_path):
    """The launch has only the two HiCache flags that name the backend and give its settings."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    write_host(tmp_path / "host", [str(first), str(second)], [f"{first},{second}"], ())
    site = SITECUSTOMIZE.format(root=str(tmp_path / "host"), cpus={first, second})
    (tmp_path / "sitecustomize.py").write_text(site)
    env = {"UCM_CPU_AFFINITY": "1", "PYTHONPATH": str(tmp_path)}
    flags = backend({"storage_backends": store, "chunk_tokens": BLOCK})
    with Server(model, *flags, directory=tmp_path, block_tokens=BLOCK, env=env) as server:
        save(server, model, store, three_blocks(0))
        server.flush()
        assert hit(server, model, three_blocks(0)) == 3 * BLOCK
        assert placements(server) == ({(first,)}, {(second,)})
