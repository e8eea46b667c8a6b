"""Every command gives a message for a file that is too large, too deep, endless or broken."""

import json
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from ucm_adapt.cli import main
from ucm_adapt.config import read_file, read_mapping
from ucm_adapt.errors import ConfigError

STORE = "storage_backends: /kv\n"
REQUEST = '{"input_length": 512, "hash_ids": [1]}\n'


def aliases(levels, form="[{}]"):
    """YAML in which each level has nine aliases of the level before."""
    lines = ["a0: &a0 {x: 1}"]
    lines += [
        f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, levels + 1)
    ]
    return "\n".join(lines)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(*arguments):
    """Run a command that must fail, with limited memory and processor time. Returns its stderr."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-c", "from ucm_adapt.cli import main; raise SystemExit(main())"]
    done = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, preexec_fn=limit, timeout=120
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr[-500:]
    return done.stderr


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_nine_levels_of_aliases_are_refused_by_the_limit(form):
    Path("ucm.yaml").write_text(aliases(9, form))
    assert "more values than the limit of 20,000" in refusal("config", "ucm.yaml")


def test_an_endless_file_is_refused_by_the_limit():
    assert "larger than the limit of 1 MiB" in refusal("config", "/dev/zero")
    assert "longer than the limit of 4 MiB" in refusal("replay", "/dev/zero", "--capacity", "1")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STORE + r'cache_namespace: "\UFFFFFFFF"', ":2: not valid YAML: an escape"),
        (STORE + r'cache_namespace: "\U00110000"', ":2: not valid YAML: an escape"),
        (f"%YAML 1.{'1' * 5000}\n---\n{STORE}", ":1: not valid YAML"),
        (r'storage_backends: "/kv\ud800"', ":1: storage_backends must be directories"),
        (f"storage_backends: /{'a' * 5000}", ":1: storage_backends must be directories"),
        (f"storage_backends: {':'.join(f'/{n}' for n in range(300))}", "at most 256 directories"),
        (f"{STORE}timeout_ms: {'9' * 5000}", ":2: timeout_ms must be a whole number"),
        (f"{STORE}max_age_hours: {'9' * 100_000}x", ":2: max_age_hours must be a number"),
        (f"{STORE}posix_capacity_gb: 1e99999999", ":2: posix_capacity_gb must be a number"),
        (f"{STORE}? {'k' * 5000}\n: 1", ":2: unknown key"),
        (f"{STORE}é: \x00", ":2: not valid YAML: it has a control character"),
        ("[" * 100_000, "the limit is 32 levels"),
        ("- " * 1000, "the limit is 32 levels"),
        ("[" + "1," * 21_000 + "]", "the limit of 20,000"),
        (f"a: &a {'x' * 1000}\nb: [{'*a,' * 2000}]", "more text than the limit of 1 MiB"),
        (STORE + "#" * (1 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=range(16),
)
def test_a_bad_configuration_gets_a_short_message(capsys, content, message):
    Path("ucm.yaml").write_text(content)
    assert main(["config", "ucm.yaml"]) == 2
    said = capsys.readouterr().err
    assert message in said and len(said) < 500


def test_an_inline_mapping_has_the_same_limits():
    """SGLang loads `@FILE` itself, and hands us the aliases as shared objects."""
    endless = {}
    endless["metrics_config"] = endless
    for mapping, message in (
        (yaml.safe_load(aliases(5)), "the limit of 20,000"),
        (endless, "the limit is 32 levels"),
        ({"timeout_ms": 10**5000}, "too many digits"),
    ):
        with pytest.raises(ConfigError, match=message):
            read_mapping(mapping)


def test_a_large_configuration_within_the_limits_is_read():
    metrics = [{"name": f"metric_{n}", "buckets": list(range(10))} for n in range(300)]
    Path("ucm.yaml").write_text(f"{STORE}metrics_config: {json.dumps(metrics)}\n")
    assert read_file("ucm.yaml").store.storage_backends == ("/kv",)


def test_a_pipe_is_read_if_it_has_a_writer_and_refused_if_not(monkeypatch, capsys):
    from ucm_adapt import inputs

    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_text, args=(STORE,))
    writer.start()
    assert read_file("pipe").store.storage_backends == ("/kv",)
    writer.join()

    monkeypatch.setattr(inputs, "_WRITER_TIMEOUT_MS", 1)
    for command in (["config", "pipe"], ["replay", "pipe", "--capacity", "1"]):
        assert main(command) == 2
        assert "nothing writes to it" in capsys.readouterr().err

    reading, writing = os.pipe()
    threading.Timer(0.1, lambda: (os.write(writing, STORE.encode()), os.close(writing))).start()
    assert read_file(f"/dev/fd/{reading}").store.storage_backends == ("/kv",)
    os.close(reading)


def test_a_home_that_does_not_exist_is_a_missing_file(capsys):
    assert main(["config", "~no-such-user/ucm.yaml"]) == 2
    assert "No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [("a" + ".a" * 5000 + " = 1", "200 dots"), ("a = " + "[" * 5000, "nested too deeply")],
    ids=range(2),
)
def test_toml_has_limits_too(capsys, content, message):
    Path("extra.toml").write_text(content)
    assert main(["config", "@extra.toml"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t", REQUEST.replace("}", f', "x": {"[" * 40}{"]" * 40}}}'), "the limit of 32 levels"),
        ("t", "[" * 100_000, "the limit of 32 levels"),
        ("t", REQUEST.replace("512", "9" * 5000), "too many digits"),
        ("t", REQUEST + (" " * 1023 + "\n") * 1100, "no request for more than the limit of 1 MiB"),
        ("t", "[" + "[]," * 100_000, "more brackets than the limit of 100,000"),
        ("t.json", json.dumps([json.loads(REQUEST)], indent=2), "pipe it through jq"),
        ("t.jsonl.gz", "\x1f\x8b\x08", "pipe it through zcat"),
    ],
    ids=range(7),
)
def test_a_bad_trace_gets_a_message(capsys, name, content, message):
    Path(name).write_text(content, "latin-1")
    assert main(["replay", name, "--capacity", "1"]) == 2
    assert message in capsys.readouterr().err


def test_traces_are_limited_in_size_and_in_requests(capsys, monkeypatch):
    Path("t").write_text(REQUEST * 3)
    monkeypatch.setattr("ucm_adapt.tools.replay.reader.MAX_REQUESTS", 5)
    assert main(["replay", "t", "t", "--capacity", "1"]) == 2
    assert "t:3: there are more requests than the limit of 5" in capsys.readouterr().err
    os.truncate("t", 17 << 30)
    assert main(["replay", "t", "--capacity", "1"]) == 2
    assert "larger than the limit of 16 GiB" in capsys.readouterr().err


def test_the_doctor_stops_at_settings_that_it_cannot_read(capsys):
    Path("ucm.yaml").write_text("#" * (2 << 20))
    assert main(["doctor", "ucm.yaml", "--format", "json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert "the limit of 1 MiB" in finding["text"]
