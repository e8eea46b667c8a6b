"""The doctor's parts that need no engine or torch. The rest is in tests/engines/tools."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.waiting import until
from ucm_adapt.cli import main
from ucm_adapt.errors import ConfigError
from ucm_adapt.store import StoreConfig
from ucm_adapt.tools.doctor import child, render
from ucm_adapt.tools.doctor.devices import copy_paths, pinning
from ucm_adapt.tools.doctor.findings import Level, Topic
from ucm_adapt.tools.doctor.software import configuration, engines, variables
from ucm_adapt.tools.doctor.storage import directories, mount_table
from ucm_adapt.tools.doctor.trial import server

TOPIC = Topic("directory", "/mnt/kv")
GIB = 1 << 30


def levels(findings):
    return [finding.level.value for finding in findings]


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


def fail_after_one_result(failure):
    """Runs in the child process, and yields its id before it fails."""
    yield os.getpid()
    if failure == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    elif failure == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    raise {"refusal": ConfigError, "bug": KeyError}[failure]("its words")


@pytest.mark.parametrize(
    ("failure", "error", "expected_text"),
    [
        ("hang", child.ChildTimeoutError, "no answer in 8 s"),
        ("crash", child.ChildError, "signal 11"),
        ("refusal", ConfigError, "^its words$"),
        ("bug", child.ChildError, "status 1: KeyError: 'its words'"),
    ],
)
def test_a_failed_child_gives_its_earlier_results_and_leaves_no_process(
    failure, error, expected_text
):
    results = child.results(
        f"{__name__}:fail_after_one_result", failure, timeout_s=8 if failure == "hang" else 60
    )
    pid = next(results)
    with pytest.raises(error, match=expected_text):
        next(results)
    assert not is_running(pid)


def test_a_server_that_stops_gives_its_root_cause_and_leaves_no_process(tmp_path):
    script = "sleep 600 & echo $! >pid; echo ValueError: no memory; "
    script += "echo RuntimeError: See root cause above.; exit 3"
    starting = server.serving(["sh", "-c", script], os.environ, tmp_path / "log")
    with pytest.raises(server.StartError, match=r"status 3: ValueError: no memory$"), starting:
        pass
    until(lambda: not is_running((tmp_path / "pid").read_text().strip()))


def test_a_missing_engine_is_a_problem_and_the_other_topics_still_run(store, capsys, monkeypatch):
    monkeypatch.setattr(engines, "installed", list)
    assert main(["doctor", str(store), "--format", "json"]) == 1
    report = json.loads(capsys.readouterr().out)
    first, *rest = report["findings"]
    assert not report["would_work"] and first["level"] == "problem" and "install" in first["fix"]
    figures = {name for f in rest if f["subject"] == str(store) for name in f["figures"]}
    assert figures >= {"options", "latency_ms", "free_bytes", "load_gb_per_s"}
    assert not list(store.iterdir())


@pytest.mark.parametrize(
    ("release", "expected_text"), [("0.1.0", "older than"), ("99.0.0", "module gone")]
)
def test_a_release_that_does_not_fit_is_a_problem(tmp_path, monkeypatch, release, expected_text):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm.dist-info").mkdir()
    (tmp_path / "vllm.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {release}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (finding,) = engines.diagnose(["vllm"])
    assert finding.level is Level.PROBLEM and expected_text in finding.text
    assert finding.subject == f"vllm {release}" and "supported release" in finding.fix


def test_a_wrong_setting_is_a_problem_with_its_line(tmp_path):
    (file := tmp_path / "ucm.yaml").write_text("storage_backends: /kv\nio_drect: true\n")
    settings, (finding,) = configuration.diagnose(str(file), ["vllm"])
    assert finding.level is Level.PROBLEM and 'ucm.yaml:2: unknown key "io_drect"' in finding.text
    assert not settings.store.storage_backends


@pytest.mark.parametrize(
    ("engine", "pipeline", "found"),
    [
        ("vllm", "Cache|Posix", ["nothing limits"]),
        ("sglang", "Posix", ["nothing limits", "use_layerwise"]),
    ],
)
def test_settings_are_read_as_the_engine_would(tmp_path, engine, pipeline, found):
    (file := tmp_path / "ucm.yaml").write_text("storage_backends: /kv\nuse_layerwise: true\n")
    settings, findings = configuration.diagnose(str(file), [engine])
    assert settings.store.store_pipeline == pipeline
    warnings = [finding.text for finding in findings if finding.level is Level.WARNING]
    assert all(
        text.startswith(expected_text) for text, expected_text in zip(warnings, found, strict=True)
    )


@pytest.mark.parametrize(
    ("variable", "value", "engine", "found"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "a:1,expandable_segments:True", "vllm", ["problem"]),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False", "vllm", []),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", "sglang", []),
        ("PYTORCH_ALLOC_CONF", "expandable_segments:True", "vllm", ["warning"]),
        ("VLLM_PLUGINS", "", "vllm", ["problem"]),
        ("VLLM_PLUGINS", "other,ucm_adapt", "vllm", []),
        ("SGLANG_PLUGINS", "", "sglang", []),
        ("SGLANG_PLUGINS", "other", "sglang", ["problem"]),
        ("ENABLE_UCM_PATCH", "maybe", "vllm", ["problem"]),
        ("VLLM_USE_REROPE", "1", "vllm", ["problem"]),
        ("UCM_LOG_PATH", "/logs", "vllm", ["warning"]),
    ],
)
def test_a_variable_is_named_if_it_matters(monkeypatch, variable, value, engine, found):
    monkeypatch.setattr(os, "environ", {variable: value})
    findings = list(variables.diagnose([engine], sparse=False))
    assert levels(findings) == found and all(variable in f.text for f in findings)


def test_each_directory_gets_its_own_verdict(tmp_path, store):
    (tmp_path / "file").touch()
    roots = [tmp_path / "missing", store, tmp_path / "file"]
    findings = list(directories.diagnose(StoreConfig(roots, posix_capacity_gb=0.001)))
    problems = {f.subject: f.text for f in findings if f.level is Level.PROBLEM}
    assert list(problems) == [str(roots[0]), str(roots[2])]
    assert "does not exist" in problems[str(roots[0])]
    assert any("were saved" in f.text for f in findings if f.subject == str(store))


def test_a_missing_directory_for_the_policy_is_a_problem(tmp_path):
    config = StoreConfig([], store_pipeline="Cache", cache_policy_directory=str(tmp_path / "no"))
    assert levels(directories.diagnose(config)) == ["problem"]


@pytest.fixture
def mount_of(tmp_path, monkeypatch):
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        "2 1 0:5 / /mnt/kv rw - tmpfs tmpfs rw,size=1024k\n"
        "3 2 0:6 / /mnt/kv rw - nfs4 files:/kv rw,hard\n"
        "4 1 0:7 / /mnt/my\\040kv ro shared:2 master:1 - nfs files:/b rw,lookupcache=pos\n"
        "5 1 0:8 / /dev/shm rw - tmpfs shm rw\n"
    )
    monkeypatch.setattr(mount_table, "TABLE", tmp_path / "mountinfo")
    return mount_table.mount_of


@pytest.mark.parametrize(
    ("path", "expected_text", "fix"),
    [
        ("/mnt/kv/a", "nfs4 from files:/kv on /mnt/kv (rw,hard)", "lookupcache=positive"),
        ("/mnt/kv2", "ext4 from /dev/sda1 on / (rw,relatime)", None),
        ("/mnt/my kv", "on /mnt/my kv (ro,lookupcache=pos)", None),
        ("/dev/shm/kv", "a reboot loses them", "on a disk"),
    ],
)
def test_a_path_belongs_to_the_last_mount_on_its_longest_prefix(mount_of, path, expected_text, fix):
    finding = directories.assess_mount(TOPIC, mount_of(path))
    assert expected_text in finding.text and (
        fix in finding.fix if fix else finding.level is Level.OK
    )


def test_latency_is_judged_by_the_deadline_of_a_lookup():
    config = StoreConfig(["/kv"])
    findings = [directories.assess_latency(TOPIC, s, config) for s in (0.002, 0.1, 1.5)]
    assert levels(findings) == ["ok", "warning", "problem"]


def test_space_is_judged_by_a_directorys_share_of_the_capacity():
    config = StoreConfig(["/a", "/b"], posix_capacity_gb=100)
    disks = [(5 * GIB, 60 * GIB), (5 * GIB, 40 * GIB), (GIB // 2, 60 * GIB), (0, 0)]
    findings = [directories.assess_space(TOPIC, *disk, config) for disk in disks]
    assert levels(findings) == ["ok", "warning", "warning", "ok"]


def test_a_tier_that_does_not_fit_in_memory_earns_a_warning():
    def memory(gib):
        return next(pinning.diagnose_limits(StoreConfig(["/kv"], cache_buffer_capacity_gb=gib), 8))

    assert levels([memory(0.01), memory(1e6)]) == ["ok", "warning"]


def test_memory_that_stays_pageable_earns_a_warning():
    assert levels(pinning.assess(TOPIC, GIB, rest) for rest in (0, GIB)) == ["ok", "warning"]


def path_result(path, load=None):
    if load is None:
        return copy_paths.PathResult(path, step="behind compute", error="wrong bytes")
    speeds = {"page_bytes": 8192, "save": 1, "load": load, "torch_save": 50, "torch_load": 50}
    return copy_paths.PathResult(path, "a GPU", ["right bytes"], [speeds])


@pytest.mark.parametrize(
    ("loads", "found", "fix"),
    [
        ((45, None, 46), ["ok", "warning", "ok"], None),
        ((None, 20, 40), ["problem", "ok", "ok"], "set cuda_copy: plain"),
        ((None, None, None), ["problem", "warning", "warning"], "no path works"),
        ((26, 48, 10), ["warning", "ok", "ok"], "set cuda_copy: batch"),
        ((10, 10, 10), ["warning", "ok", "ok"], "cache_stream_number"),
    ],
)
def test_only_a_failure_of_the_configured_copy_path_is_a_problem(loads, found, fix):
    results = list(map(path_result, ("auto", "batch", "plain"), loads))
    findings = list(copy_paths.assess("cuda:0", results))
    assert levels(findings) == found and (fix is None or fix in findings[0].fix)


@pytest.mark.parametrize("step", [copy_paths.CAPTURE_STEP, copy_paths.BASELINE_STEP])
def test_a_step_that_no_server_needs_is_only_a_warning(step):
    failed = copy_paths.PathResult(
        "auto", "a GPU", ["right bytes"], step=step, error="out of memory"
    )
    assert levels(copy_paths.assess("cuda:0", [failed])) == ["warning"]


def test_text_has_each_fix_and_no_control_character():
    findings = [Topic("directory", "/a\nb\x1b[2J").problem("gone\nfor good", "mount it")]
    findings += [TOPIC.warning("slow", "wait")] * 2
    first, second, fix = render.finding_text(findings[0]).split("\n")
    assert first == r"FAIL  directory  /a\nb\x1b[2J: gone"
    assert (second.strip(), fix.strip()) == ("for good", "Fix: mount it")
    assert render.verdict_text(findings) == "A server would not work here (1 problem, 2 warnings)."
    assert render.verdict_text(findings[1:]).startswith("A server would work")
