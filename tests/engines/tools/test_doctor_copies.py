"""The doctor's checks of copy paths, on torch's CPU device. Each is also shown to fail."""

import contextlib

import pytest
import torch

from ucm_adapt.store import Store, StoreConfig, Task
from ucm_adapt.tools.doctor.devices import copy_checks, copy_paths, pinning
from ucm_adapt.tools.doctor.devices.inventory import Accelerator
from ucm_adapt.tools.doctor.findings import Level

CPU = torch.device("cpu")
CONFIG = StoreConfig(["/never/touched"])


@pytest.fixture
def kv():
    return copy_checks.new_kv(CPU, page_bytes=4096, total_bytes=1 << 20, layers=8)


@pytest.mark.parametrize("path", ["auto", "torch"])
def test_a_working_path_passes_every_check(kv, path):
    with copy_checks.open_path(kv, path) as opened:
        opened.check_bytes()
        opened.check_behind_compute()
        assert min(opened.bandwidth(rounds=1)) > 0


def test_pages_need_not_be_adjacent(kv):
    with copy_checks.open_path(kv.transpose(0, 1)[:, :, :1000], "auto") as opened:
        opened.check_bytes()


def test_every_timed_save_copies_every_block(kv, monkeypatch):
    stores, plain_init = [], Store.__init__
    monkeypatch.setattr(Store, "__init__", lambda s, c: stores.append(s) or plain_init(s, c))
    with copy_checks.open_path(kv, "auto") as opened:
        opened.bandwidth(rounds=2)
    assert stores[0].stats()["cache"].dumped_blocks == 3 * kv.shape[1]


@pytest.mark.parametrize("check", ["check_bytes", "check_behind_compute", "bandwidth"])
def test_one_wrong_byte_fails_each_check(kv, monkeypatch, check):
    def load(store, where, hashes, memory, slots, **options):
        task = plain_load(store, where, hashes, memory, slots, **options)
        task.wait()
        kv[3, slots[0], 7] ^= 1
        return task

    plain_load = Store.load
    monkeypatch.setattr(Store, "load", load)
    with (
        copy_checks.open_path(kv, "auto") as opened,
        pytest.raises(copy_checks.CopyError, match="1 of 256 pages had wrong bytes"),
    ):
        getattr(opened, check)()


@pytest.mark.parametrize("late", [0, 1], ids=["a save", "a load"])
def test_a_copy_that_gets_ahead_of_the_compute_fails(kv, monkeypatch, late):
    """One write stays queued until the device is synchronised, which the host's path never does."""
    writes, queued = [], []

    def then_write(compute, values):
        if len(writes) == late:
            queued.append(values)
        else:
            kv.copy_(values)
        writes.append(values)

    monkeypatch.setattr(copy_checks._Compute, "then_write", then_write)
    monkeypatch.setattr(copy_checks, "_synchronize", lambda kv: queued and kv.copy_(queued.pop()))
    with (
        copy_checks.open_path(kv, "auto") as opened,
        pytest.raises(copy_checks.CopyError, match=r"256 of 256 pages .* behind running compute"),
    ):
        opened.check_behind_compute()


@pytest.fixture
def captures(monkeypatch):
    """Stands in for CUDA graphs, and lists each capture's mode and the tasks that it outlasted."""

    class Graph:
        def capture_begin(self, capture_error_mode):
            found.append([capture_error_mode])

        def capture_end(self):
            found[-1] = tuple(found[-1])

        def replay(self):
            """On a CPU, the captured work has run already."""

    def wait(task):
        if found and isinstance(found[-1], list):
            found[-1].append("a task")
        return plain_wait(task)

    found, plain_wait = [], Task.wait
    monkeypatch.setattr(Task, "wait", wait)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    return found


@pytest.mark.parametrize(("path", "mode"), [("auto", "global"), ("torch", "thread_local")])
def test_a_save_and_a_load_each_end_within_a_capture(kv, captures, path, mode):
    with copy_checks.open_path(kv, path) as opened:
        opened.check_beside_capture()
    assert captures == [(mode,), (mode, "a task"), (mode, "a task")]


def test_a_spoiled_capture_fails(kv, captures, monkeypatch):
    def capture_end(graph):
        if "a task" in captures[-1]:
            raise RuntimeError("CUDA error: invalidated\nand torch's advice")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", capture_end)
    with (
        copy_checks.open_path(kv, "auto") as opened,
        pytest.raises(copy_checks.CopyError, match=r"capture failed: CUDA error: invalidated$"),
    ):
        opened.check_beside_capture()


def test_every_path_is_reported_with_its_bandwidth(monkeypatch):
    monkeypatch.setattr(copy_paths, "TOTAL_BYTES", 8 << 20)
    findings = list(copy_paths.diagnose(Accelerator("cpu", "", 0, ("torch",)), CONFIG, print))
    assert [finding.subject for finding in findings] == ["auto on cpu", "torch on cpu"]
    for finding in findings:
        assert finding.figures["passed"] == ["right bytes", "behind compute"], finding.text
        assert [each["page_bytes"] for each in finding.figures["bandwidth"]] == [8192, 65536]


def test_a_crash_is_a_finding_that_names_its_step(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, wrapt\n"
        "@wrapt.when_imported('ucm_adapt.tools.doctor.devices.copy_checks')\n"
        "def crash(copy_checks):\n"
        "    copy_checks.CopyPath.check_behind_compute = lambda _: os.kill(os.getpid(), 11)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(copy_paths, "TOTAL_BYTES", 8 << 20)
    (finding,) = copy_paths.diagnose(Accelerator("cpu", "", 0, ()), CONFIG, print)
    assert finding.level is Level.PROBLEM and finding.figures["passed"] == ["right bytes"]
    assert "failed at behind compute: it was ended by signal 11" in finding.text


def test_a_memory_tier_is_set_up_in_a_child():
    config = StoreConfig([], store_pipeline="Cache", cache_buffer_capacity_gb=0.03)
    finding = pinning.diagnose_device(Accelerator("cpu", "", 0, ()), config, workers=1)
    assert finding.level is Level.OK and "needs no pinned tier" in finding.text, finding.text
