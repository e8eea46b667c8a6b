"""Reading upstream's YAML and inline settings, with their warnings and errors."""

import json
import re
from pathlib import Path

import pytest

from ucm_adapt.cli import main
from ucm_adapt.config import (
    Settings,
    environment,
    environment_warnings,
    read_file,
    read_mapping,
    schema,
)
from ucm_adapt.errors import ConfigError
from ucm_adapt.store import HealthConfig, StoreConfig

YAML = """\
ucm_connectors:
  - ucm_connector_name: UcmNfsStore
    ucm_connector_config:
      storage_backends: /mnt/a:/mnt/é
      io_direct: false
      timeout_ms: 5000
"""
EXPECTED = Settings(StoreConfig(["/mnt/a", "/mnt/é"], io_direct=False, timeout_ms=5000))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content):
    Path("ucm.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file("ucm.yaml")


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.replace("\n", "\r\n"),
        YAML.replace("\n", "  # note\n").rstrip(),
        f"---\n{YAML}...\n",
        YAML.replace("false", '"false"').replace("5000", "'5000'"),
        YAML.replace("false", "No").replace("5000", "5_000"),
        YAML.replace("/mnt/a:/mnt/é", "[/mnt/a/, /mnt/é]"),
        YAML.replace("io_direct: false", "<<: {io_direct: false, timeout_ms: 1}"),
        "storage_backends: /mnt/a:/mnt/é\nio_direct: off\ntimeout_ms: 5000.0\n",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(content):
    assert read(content) == EXPECTED
    assert not read(content).warnings


def test_inline_settings_mean_the_same_as_a_file():
    store = {"storage_backends": "/mnt/a:/mnt/é", "io_direct": False, "timeout_ms": 5000}
    entry = {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": store}
    assert read_mapping({"ucm_connectors": [entry]}) == read_mapping(store) == EXPECTED


def test_a_directory_alone_is_enough():
    assert read_mapping({"storage_backends": "cache"}) == Settings(StoreConfig([Path("cache")]))


def test_keys_beside_a_file_are_warned_about():
    read(YAML)
    settings = read_mapping({"UCM_CONFIG_FILE": "ucm.yaml", "io_direct": True})
    assert settings == EXPECTED
    assert "io_direct has no effect: the settings come from ucm.yaml" in settings.warnings[0]


def test_text_stays_text():
    for name in ("010", "no", "1e3", "2024-01-02"):
        assert read(f"{YAML}cache_namespace: {name}\n").cache_namespace == name


def test_upstreams_usual_pipeline_starts_with_a_warning_for_each_unsupported_key():
    settings = read(
        YAML.replace("UcmNfsStore", "UcmPipelineStore")
        + '      store_pipeline: "Cache|Posix"\n      share_buffer_enable: true\n'
        + "      posix_capacity_gb: 0\n      store_health: {health_check_timeout_s: 5}\n"
        + "use_request_async_load: false\nenable_event_sync: true\nenable_record_traces: false\n"
    )
    assert settings.store.store_health == HealthConfig(health_check_timeout_s=5)
    assert sorted(warning.partition(" has no")[0] for warning in settings.warnings) == [
        "ucm.yaml:11: use_request_async_load",
        "ucm.yaml:8: share_buffer_enable",
    ]


def test_a_key_for_a_stage_that_is_not_there_is_warned_about():
    alone = read_mapping({"store_pipeline": "Cache", "posix_capacity_gb": 5})
    assert alone.store == StoreConfig([], store_pipeline="Cache")
    assert alone.warnings[0].endswith("no effect: the pipeline Cache has no Posix stage")
    assert read_mapping(alone.as_mapping()) == alone


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            YAML.replace("timeout_ms", "posix_capacity"),
            'ucm.yaml:6: unknown key "posix_capacity" in ucm_connector_config; '
            'did you mean "posix_capacity_gb"?',
        ),
        (YAML + "io_direct: true", "ucm.yaml:7: unknown key .* belongs in ucm_connector_config"),
        (YAML.replace("ucm_connectors", "ucm_connector"), ':1: .* mean "ucm_connectors"'),
        (YAML.replace("false", "maybe"), ':5: io_direct must be true or false, not "maybe"'),
        (YAML.replace(" false", ""), ":5: io_direct must be true or false, not an empty value"),
        (YAML.replace("5000", "0"), ":6: timeout_ms must be a whole number from 1"),
        (YAML.replace("5000", "5.000"), ':6: timeout_ms .* not "5.000"'),
        (YAML.replace("5000", "5,000"), ':6: timeout_ms .* not "5,000"'),
        (YAML.replace("/mnt/é", "/mnt/a/"), ":4: storage_backends must be different"),
        (YAML.replace(":/", "::/"), ":4: storage_backends must be directories"),
        (YAML.replace("Nfs", "Mooncake"), ':2: ucm_connector_name must be .* "UcmMooncakeStore"'),
        (YAML + "      store_pipeline: YuanRong", ':7: store_pipeline must be .* not "YuanRong"'),
        (YAML + "      stream_number: many", ":7: stream_number must be a whole number"),
        (YAML + "      posix_capacity_gb: 1,5", ":7: posix_capacity_gb must be a number"),
        (YAML + "      store_health: {failure_threshold: 9}", ":7: failure_threshold is above"),
        (YAML + "ucm_ec_connector: {a: b}", ":7: ucm_ec_connector is not supported"),
        (YAML + "      io_direct: true", ':7: "io_direct" is already set at ucm.yaml:5'),
        (YAML + "  - {}", ":1: ucm_connectors needs a list .* not 2 entries"),
        (YAML.replace("      io", "\tio"), ":5: not valid YAML: .* tab"),
        (YAML.replace("name: ", "name:\u00a0"), ":2: not valid YAML: .* no-break space"),
        (YAML.replace("false", "[false"), ":6: not valid YAML"),
        (YAML.replace("false", "!env X"), ":5: the YAML tag !env"),
        (YAML + "---\nio_direct: true", ":8: a second YAML document"),
        (YAML.encode("latin-1"), ":4: the file is not UTF-8"),
        ("a: &loop [*loop]", ":1: .* an alias includes itself"),
        ("io_direct: true", ":1: storage_backends is missing"),
        ("- a list", ":1: the configuration needs .* not a list"),
        ("# nothing\n", ":1: the file is empty"),
    ],
)
def test_an_error_names_the_file_line_and_cause(content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(content)
    assert str(caught.value).startswith("ucm.yaml:")


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, "kv_connector_extra_config: storage_backends is missing"),
        ({"UCM_CONFIG_FILE": "gone.yaml"}, "gone.yaml: cannot read the file: No such file"),
        ({"UCM_CONFIG_FILE": None}, "UCM_CONFIG_FILE: expected the path"),
        ({"ucm_config_file": "x"}, 'did you mean "UCM_CONFIG_FILE"'),
        ({"storage_backends": "/a", "timeout_ms": True}, r"config.timeout_ms: .* not \"true\""),
    ],
)
def test_an_inline_error_names_the_key(mapping, message):
    with pytest.raises(ConfigError, match=message):
        read_mapping(mapping)


def test_the_command_prints_settings_that_read_back_the_same(tmp_path, capsys):
    settings = read(YAML.replace("/mnt/a:/mnt/é", str(tmp_path)))
    assert main(["config", "ucm.yaml"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["io_direct"] is False and read_mapping(printed) == settings


@pytest.mark.parametrize(("path", "cause"), [("gone", "does not exist"), ("ucm.yaml", "is not a")])
def test_the_command_reports_a_directory_that_is_not_there(capsys, path, cause):
    read(YAML.replace("/mnt/a:/mnt/é", path))
    assert main(["config", "ucm.yaml"]) == 2
    out, err = capsys.readouterr()
    assert not out and re.search(f'ucm.yaml:4: .*{path}" {cause}', err)


def test_upstreams_variables_are_warned_about_or_refused(monkeypatch):
    monkeypatch.setenv("VLLM_USE_REROPE", "0")
    monkeypatch.setenv("UCM_LOG_PATH", "log")
    assert [warning.split()[0] for warning in environment_warnings()] == ["UCM_LOG_PATH"]
    monkeypatch.setenv("VLLM_USE_REROPE", "1")
    with pytest.raises(ConfigError, match="VLLM_USE_REROPE is not supported"):
        environment_warnings()


@pytest.mark.parametrize("switch", ["0", "1"])
def test_cpu_affinity_is_warned_about_only_without_the_patches(monkeypatch, switch):
    monkeypatch.setenv("VLLM_CPU_AFFINITY", "1")
    monkeypatch.setenv("ENABLE_UCM_PATCH", switch)
    warning = "VLLM_CPU_AFFINITY has no effect: it needs ENABLE_UCM_PATCH=1"
    assert environment_warnings() == ([warning] if switch == "0" else [])


def test_the_manual_lists_each_key_under_its_treatment():
    manual = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
    sections = {part.partition("\n")[0]: part for part in manual.split("\n## ")}
    headings = dict.fromkeys(environment.WARNED, "Accepted with a warning")
    headings |= dict.fromkeys(environment.REFUSED, "Refused")
    for key, rule in (schema.TOP | schema.CONNECTOR | schema.STORE | schema.HEALTH).items():
        if isinstance(rule, schema.Unsupported):
            headings[key] = "Refused" if rule.refused else "Accepted with a warning"
        else:
            headings[key] = "Honoured"
    assert [key for key, heading in headings.items() if f"{key}`" not in sections[heading]] == []
