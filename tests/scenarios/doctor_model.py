"""What `ucm-adapt doctor --model` does alike on both engines."""

import json
import shlex

import pytest

from tests import most_served
from tests.doctor_verdicts import run, verdict_of


@pytest.mark.full
class BadLaunches:
    """Each of these is an error of one line, with the exit status 2."""

    def error_of(self, model, *flags, **variables):
        status, output = run(model, *flags, **variables)
        assert (status, output.count("\n")) == (2, 1), output
        return output

    def test_an_unknown_flag_is_named(self, model):
        assert "rejects the flags: unrecognized arguments: --quickly" in self.error_of(
            model, "--quickly"
        )

    def test_an_unreachable_hub_is_named(self, tmp_path):
        error = self.error_of("nobody/nothing", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
        assert "nobody/nothing is not a directory, and the hub did not give" in error

    def test_remote_code_needs_its_flag_and_is_not_run_without_it(self, tmp_path):
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

        assert "if you trust it, add --trust-remote-code" in self.error_of(tmp_path)
        assert not (tmp_path / "ran").exists()


def check_published_launch(engine, model, directory):
    """Requires that a launch in docs/models.md is cached, with the size that is given there."""
    launch = model[engine]
    flags = shlex.split(f"{launch['flags']} {launch.get('add', '')}")
    checkpoint = most_served.write_config(model, directory)

    verdict = verdict_of(checkpoint, *flags, gpu=launch.get("gpu", "h200"))

    assert verdict["outcome"] == "cached", verdict["reason"]
    assert verdict["token_bytes"] == launch["token_bytes"]
