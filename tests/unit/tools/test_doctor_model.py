"""What `ucm-adapt doctor --model` decides before it needs an engine."""

import pytest

from ucm_adapt.cli import doctor, main
from ucm_adapt.errors import ConfigError
from ucm_adapt.tools.doctor.model import checkpoint


@pytest.mark.parametrize(
    ("argv", "own", "engine"),
    [
        ("doctor --model m -- --tp 8 -- x", "doctor --model m", "--tp 8 -- x"),
        ("doctor --model=m", "doctor --model=m", ""),
        ("doctor -- -odd.yaml", "doctor -- -odd.yaml", ""),
        ("verify --model m -- url", "verify --model m -- url", ""),
    ],
)
def test_only_the_flags_after_a_models_dashes_go_to_the_engine(argv, own, engine):
    assert doctor.split_engine_flags(argv.split()) == (own.split(), engine.split())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--gpu b200", "--gpu and --engine need --model"),
        ("ucm.yaml --model m", "--model takes neither CONFIG nor --trial"),
        ("--model m", "--model needs vllm or sglang: run it in the environment"),
        ("--model m --engine sglang", "--model needs sglang: "),
    ],
)
def test_a_command_that_cannot_be_answered_is_an_error(capsys, argv, message):
    assert main(["doctor", *argv.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'{\n"model_type": "llama",\n}', "config.json:3: it is not JSON"),
        (b"", "config.json:1: it is not JSON"),
        (b"[]", "config.json: it needs one JSON object"),
        ("{}".encode("utf-8-sig"), "config.json:1: it is not JSON: Unexpected UTF-8 BOM"),
        ("{}".encode("utf-16"), "config.json: it is not in UTF-8"),
    ],
)
def test_a_bad_configuration_is_named_with_its_line(tmp_path, contents, message):
    (tmp_path / "config.json").write_bytes(contents)
    with pytest.raises(ConfigError, match=message):
        checkpoint.require_readable(str(tmp_path))


@pytest.mark.parametrize(
    ("path", "message"),
    [("gone", "no such directory"), (".", "has no config.json"), ("file", "is a file")],
)
def test_a_path_that_is_not_a_model_is_named(tmp_path, path, message):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=message):
        checkpoint.require_readable(str(tmp_path / path))
