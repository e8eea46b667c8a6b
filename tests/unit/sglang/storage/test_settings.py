"""How our settings are read from SGLang's launch line. No engine is needed."""

import pytest

from ucm_adapt.errors import ConfigError
from ucm_adapt.sglang.storage import settings

UPSTREAM = {"ucm_connector_name": "UcmPipelineStore"}


def test_our_line_and_upstreams_give_the_same_settings():
    own = {"storage_backends": "/kv"}
    wrapped = {"kv_connector_extra_config": UPSTREAM | {"ucm_connector_config": own}}
    assert settings.read(own) == settings.read(settings.DYNAMIC | wrapped)
    assert settings.read(own).store.store_pipeline == "Posix"
    assert settings.read(own | {"store_pipeline": "Cache|Posix"}).store.has_memory_tier


def test_the_launch_line_wins_over_the_file_and_says_so(tmp_path, monkeypatch):
    (tmp_path / "ucm.yaml").write_text("storage_backends: /file\n")
    monkeypatch.setenv(settings.FILE_VARIABLE, str(tmp_path / "ucm.yaml"))
    assert settings.read(settings.DYNAMIC).store.storage_backends == ("/file",)
    inline = settings.read({"storage_backends": "/line", "use_layerwise": True})
    assert inline.store.storage_backends == ("/line",)
    assert [w.split()[0] for w in inline.warnings] == [settings.FILE_VARIABLE, "use_layerwise"]


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("load_policy", "always", "load_policy"),
        ("load_policy", "auto", "load_policy"),
        ("cuda_copy", "plain", "cuda_copy"),
        ("copy_timeout_ms", 100, "copy_timeout_ms"),
        ("file_storage_path", "/files", "--file-storage-path"),
    ],
)
def test_a_setting_that_sglang_has_no_use_for_earns_a_warning(key, value, named):
    assert settings.read({"storage_backends": "/kv"}).warnings == ()
    (warning,) = settings.read({"storage_backends": "/kv", key: value}).warnings
    assert warning.startswith(f"{named} has no effect: ")


@pytest.mark.parametrize(
    ("name", "module", "expected"),
    [
        ("ucm", None, True),
        ("dynamic", "ucm_adapt.sglang", True),
        ("dynamic", settings.UPSTREAM_MODULE, True),
        ("dynamic", "another.backend", False),
        ("file", "ucm_adapt.sglang", False),
        (None, None, False),
    ],
)
def test_our_launch_lines_are_told_from_other_backends(name, module, expected):
    assert settings.is_ours(name, {"module_path": module}) == expected


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "has no settings"),
        ({"storage_backend": "/kv"}, 'did you mean "storage_backends"'),
        ({"kv_connector_extra_config": UPSTREAM}, "needs ucm_connector_config"),
        ({"kv_connector_extra_config": None}, 'needs "key: value" entries'),
        ({"storage_backends": "/kv", "ucm_sparse_config": {"ESA": {}}}, "for vLLM alone"),
    ],
)
def test_bad_settings_name_the_cause(extra, message):
    with pytest.raises(ConfigError, match=message):
        settings.read(extra)
