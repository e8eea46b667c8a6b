"""`ucm-adapt doctor` beside a real SGLang."""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from tests.block_files import block_files, by_cache_group, count_blocks, forge_zeroed_kv
from ucm_adapt.cli import main
from ucm_adapt.tools.doctor.findings import Level
from ucm_adapt.tools.doctor.software.configuration import DEFAULTS
from ucm_adapt.tools.doctor.trial import restart


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # Each release compiles its own page hash under the same name.
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix, "torch_extensions")))


def test_a_machine_without_a_gpu_would_work(store, capsys):
    assert main(["doctor", str(store)]) == 0
    assert "the pipeline is Posix\n" in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_trial_passes(capsys):
    status = main(["doctor", "--trial", "--format", "json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert status == 0, findings
    hits = [f["figures"]["hit_tokens"] for f in findings if f["topic"] == "trial"]
    assert hits == [restart.PROMPTS * 640, restart.PROMPTS * 700]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["plain", "short-convolution"])
def test_the_trial_fails_on_zeroed_kv(tmp_path, kind):
    def forge_before_the_restart(step):
        if step.endswith("restarting the server"):
            (store,) = tmp_path.glob("*/store")
            attention = by_cache_group(block_files(store))[-1]
            forge_zeroed_kv(max(attention, key=lambda path: count_blocks([path])))

    finding = restart.run_trial("sglang", kind, DEFAULTS, None, forge_before_the_restart)
    assert finding.level is Level.PROBLEM and "the answers are not equal" in finding.text
