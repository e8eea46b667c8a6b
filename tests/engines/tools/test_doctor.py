"""`ucm-adapt doctor` beside a real vLLM, and on a mount that hangs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.block_files import block_files, by_cache_group, forge_zeroed_kv
from tests.mounts.fuse_mount import Mount
from tests.waiting import until
from ucm_adapt.cli import main
from ucm_adapt.compat import matrix
from ucm_adapt.store import StoreConfig
from ucm_adapt.tools.doctor.findings import Level
from ucm_adapt.tools.doctor.software.configuration import DEFAULTS
from ucm_adapt.tools.doctor.storage import directories
from ucm_adapt.tools.doctor.trial import launches, restart

DETACHES_CHECKPOINTS = matrix.flag("vllm", "has_mamba_prefill_checkpoints")
HYBRID = launches.ENGINES["vllm"].hybrid(None)
WITHOUT_CHECKPOINT_SAVES = """
import wrapt

@wrapt.when_imported("ucm_adapt.vllm.scheduler.checkpoints")
def take_out(checkpoints):
    checkpoints.of_step = lambda *arguments, **options: {}
"""
UNLOADABLE = """
import wrapt

@wrapt.when_imported("{module}")
def refuse(module):
    raise RuntimeError("this is broken")
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The directory in which the trial makes its temporary directories."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.fixture
def in_every_process(tmp_path, monkeypatch):
    def run(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return run


def doctor(capsys, *arguments):
    status = main(["doctor", "--format", "json", *arguments])
    return status, json.loads(capsys.readouterr().out)["findings"]


def run_trial(kind):
    return restart.run_trial("vllm", kind, DEFAULTS, None, print)


def test_a_machine_without_a_gpu_would_work(store, capsys):
    status, findings = doctor(capsys, str(store))
    assert status == 0, findings
    topics = {finding["topic"] for finding in findings}
    assert topics == {"engine", "settings", "devices", "memory", "pinning", "directory"}
    assert findings[0]["subject"] == f"vllm {matrix.installed_release('vllm')}"


def test_a_mount_that_hangs_is_a_problem_and_hangs_nothing(store, tmp_path, monkeypatch):
    monkeypatch.setattr(directories, "TIMEOUT_S", 8)
    with Mount(store, tmp_path / "mount") as mount:
        mount.delay(1000)  # beyond the test's own time limit
        config = StoreConfig([mount.point], posix_capacity_gb=1)
        (finding,) = directories.diagnose(config)
    assert finding.level is Level.PROBLEM
    assert "no answer in 8 s (fuse" in finding.text and "mount it again" in finding.fix


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_trial_passes_and_leaves_nothing(scratch, capsys):
    status, findings = doctor(capsys, "--trial")
    assert status == 0, findings
    hits = [f["figures"]["hit_tokens"] for f in findings if f["topic"] == "trial"]
    assert hits == [restart.PROMPTS * 640] * 2
    assert not list(scratch.iterdir())


@pytest.mark.full
@pytest.mark.skipif(not DETACHES_CHECKPOINTS, reason="it needs no such mend")
def test_the_trial_fails_if_detached_checkpoints_are_not_saved(scratch, in_every_process):
    in_every_process(WITHOUT_CHECKPOINT_SAVES)
    finding = run_trial(HYBRID)
    assert finding.level is Level.PROBLEM and "only 0 of 1400 prompt tokens" in finding.text
    assert "applied connector" in Path(finding.figures["logs"], "first.log").read_text()


def one_attention_block(store):
    return by_cache_group(block_files(store))[-1][:1]


def the_states(store):
    return by_cache_group(block_files(store))[0]


@pytest.mark.full
@pytest.mark.parametrize(("kind", "choose"), [("plain", one_attention_block), (HYBRID, the_states)])
def test_the_trial_fails_on_zeroed_kv(scratch, kind, choose):
    if kind == "short-convolution":
        # This model forgets a zeroed state long before the prompt ends.
        choose = one_attention_block

    def forge_before_the_restart(step):
        if step.endswith("restarting the server"):
            (store,) = scratch.glob("*/store")
            for path in choose(store):
                forge_zeroed_kv(path)

    finding = restart.run_trial("vllm", kind, DEFAULTS, None, forge_before_the_restart)
    assert finding.level is Level.PROBLEM and "the answers are not equal" in finding.text
    assert finding.figures["difference"] > 0.15 > finding.figures["variation"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("ucm_adapt.vllm.connector", "It works without ucm-adapt"),
        ("vllm", "It fails without ucm-adapt too"),
    ],
)
def test_a_failed_start_is_attributed_to_the_engine_or_to_ucm_adapt(
    scratch, in_every_process, module, words
):
    in_every_process(UNLOADABLE.format(module=module))
    finding = run_trial("plain")
    assert finding.level is Level.PROBLEM and words in finding.text
    assert "this is broken" in finding.text


@pytest.mark.full
def test_sigterm_ends_the_trials_server_and_removes_its_files(scratch):
    command = [Path(sys.executable).with_name("ucm-adapt"), "doctor", "--trial"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        try:
            until(lambda: any(log.stat().st_size for log in scratch.glob("*/first.log")), 300)
            servers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
    assert process.returncode == 130 and servers
    assert not psutil.wait_procs(servers, timeout=10)[1]
    assert not list(scratch.glob("ucm-adapt-*"))
