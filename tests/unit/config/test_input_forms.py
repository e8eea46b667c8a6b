"""Settings, sizes and directories are accepted in the forms in which people already have them."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from ucm_adapt.cli import bench, main, store
from ucm_adapt.config import read_file, read_mapping, schema
from ucm_adapt.errors import ConfigError

GIB = 1 << 30
OURS = {"storage_backends": "kv", "timeout_ms": 5000}
VLLM = {"kv_connector": "UCMConnector", "kv_role": "kv_both", "kv_connector_extra_config": OURS}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
DYNAMIC = {"backend_name": "ucm", "module_path": "ucm_adapt.sglang", "class_name": "X"}
UPSTREAM = {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": OURS}


def multi(*children):
    """A --kv-transfer-config with a MultiConnector over the children."""
    extra = {"connectors": list(children)}
    return {**VLLM, "kv_connector": "MultiConnector", "kv_connector_extra_config": extra}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kv").mkdir()


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        found = main(list(arguments))
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture
def stdin():
    """A function that puts a text on descriptor 0, as a shell's pipe does."""
    original = os.dup(0)

    def give(text):
        reading, writing = os.pipe()
        os.write(writing, text.encode())
        os.close(writing)
        os.dup2(reading, 0)
        os.close(reading)

    yield give
    os.dup2(original, 0)
    os.close(original)


def error_of(**settings):
    """The message with which these settings are refused."""
    with pytest.raises(ConfigError) as caught:
        read_mapping({"storage_backends": "kv", **settings})
    return str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "style",
    [
        {"indent": "\t"},
        {"indent": "\t", "separators": ("\t,\r", "\t:\t"), "ensure_ascii": False},
        {"separators": (",", ":")},
        {"separators": ("\n,", "\n:")},
    ],
    ids=range(4),
)
def test_valid_json_is_read_however_it_is_laid_out(style, encoding):
    settings = {"storage_backends": ["/a", "/\U0001f600"], "io_direct": False, "timeout_ms": 5}
    Path("ucm.json").write_text(f"\t{json.dumps(settings, **style)}\t\n\t\n", encoding)
    assert read_file("ucm.json") == read_mapping(settings)


def test_json_with_tabs_has_its_errors_on_their_lines():
    for text, message in (
        ('{\n\t"storage_backends": "/a",\n\t"io_drect": true\n}', "ucm.json:3: unknown key"),
        ('{\n\t"storage_backends": "/a"\n\t"io_direct": true\n}', "ucm.json:3: .* expected ','"),
    ):
        Path("ucm.json").write_text(text)
        with pytest.raises(ConfigError, match=message):
            read_file("ucm.json")


def test_yaml_may_have_tabs_wherever_they_do_not_indent():
    Path("ucm.yaml").write_text("storage_backends:\tkv\t# here\n\t\n\t# so\ntimeout_ms: 5000\t\n")
    assert read_file("ucm.yaml") == read_mapping(OURS)


@pytest.mark.parametrize(
    ("content", "pipeline"),
    [
        (OURS, "Cache|Posix"),
        ({"UCM_CONFIG_FILE": "inner.yaml"}, "Cache|Posix"),
        (VLLM, "Cache|Posix"),
        (VLLM | {"kv_connector_extra_config": {"UCM_CONFIG_FILE": "inner.yaml"}}, "Cache|Posix"),
        (VLLM | {"kv_connector_extra_config": {"ucm_connectors": [UPSTREAM]}}, "Cache|Posix"),
        (multi(NIXL, multi(VLLM)), "Cache|Posix"),
        ({"model": "m", "kv-transfer-config": VLLM}, "Cache|Posix"),
        ({"kv_transfer_config": json.dumps(VLLM)}, "Cache|Posix"),
        (OURS | {"prefetch_threshold": 64}, "Posix"),
        (OURS | DYNAMIC, "Posix"),
        ({**DYNAMIC, "interface_v1": 1, "kv_connector_extra_config": UPSTREAM}, "Posix"),
        ({"hicache-storage-backend-extra-config": json.dumps(OURS)}, "Posix"),
        ({"hicache-storage-backend-extra-config": "@inner.yaml"}, "Posix"),
    ],
    ids=range(13),
)
def test_config_takes_each_form_from_a_file_inline_and_from_stdin(
    run, stdin, caplog, content, pipeline
):
    Path("inner.yaml").write_text(yaml.safe_dump(OURS))
    Path("config.yaml").write_text(yaml.safe_dump(content))
    stdin(json.dumps(content, indent="\t"))
    for source in ("config.yaml", json.dumps(content), "-"):
        printed = json.loads(run("config", source))
        assert read_mapping(printed) == read_mapping(OURS | {"store_pipeline": pipeline})
    assert not caplog.text


def test_config_reads_as_sglang_would_on_request(run):
    Path("extra.toml").write_text('storage_backends = "kv"\nprefetch_threshold = 1')
    for arguments in (["@extra.toml"], [json.dumps(OURS), "--engine", "sglang"]):
        assert json.loads(run("config", *arguments))["store_pipeline"] == "Posix"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NIXL, 'kv_connector is "NixlConnector"; ours is "UCMConnector"'),
        (multi(NIXL), 'kv_connector is "MultiConnector"; ours is'),
        (multi(VLLM, VLLM), "a second UCMConnector"),
        (VLLM | {"kv_connector": "MultiConnector"}, 'needs a list of "connectors"'),
        (VLLM | {"kv_role": "both"}, "kv_role must be one of kv_both"),
        (VLLM | {"io_direct": False}, "io_direct belongs in kv_connector_extra_config"),
        (VLLM | {"kv_connector_extra_config": {}}, "storage_backends is missing"),
        ({"kv_role": "kv_both"}, "kv_connector is missing"),
        (OURS | DYNAMIC | {"module_path": "other"}, 'ours is "ucm_adapt.sglang"'),
    ],
    ids=range(9),
)
def test_a_launch_that_would_not_reach_our_settings_is_an_error(run, content, message):
    assert message in run("config", json.dumps(content), status=2)


@pytest.mark.parametrize("transfer", [VLLM, multi(NIXL, VLLM)], ids=["alone", "multi"])
@pytest.mark.parametrize("flag", ["kv-offloading-size", "kv_offloading_size"])
def test_a_config_file_whose_offloading_would_replace_us_is_an_error(run, transfer, flag):
    def write(size):
        Path("vllm.yaml").write_text(yaml.safe_dump({"kv-transfer-config": transfer, flag: size}))
        return "vllm.yaml"

    for size in (4, 0):
        assert f"{flag} makes vLLM build its own" in run("config", write(size), status=2)
    assert json.loads(run("config", write(None)))["timeout_ms"] == 5000


def test_what_vllm_may_refuse_is_warned_about(run, caplog):
    content = {"kv_rol" if key == "kv_role" else key: value for key, value in VLLM.items()}
    run("config", json.dumps(content))
    assert '"kv_rol" is no field' in caplog.text and "kv_role is missing" in caplog.text


def test_the_doctor_takes_the_same_forms_and_a_list_of_directories(stdin):
    from ucm_adapt.tools.doctor.software import configuration

    Path("more").mkdir()
    stdin(json.dumps(multi(VLLM)))
    for source, roots in ((json.dumps(VLLM), ["kv"]), ("-", ["kv"]), ("kv:more", ["kv", "more"])):
        settings, _ = configuration.diagnose(source, ["vllm"])
        assert settings.store.storage_backends == tuple(map(os.path.abspath, roots))


def test_replay_reads_standard_input(run, stdin):
    stdin('{"input_length": 512, "hash_ids": [1]}\n' * 2)
    assert run("replay", "-", "--capacity", "1", "--policy", "lru").endswith("0.5000\n")


@pytest.mark.parametrize(
    "text",
    ["512Gi", "512GiB", "512G", "512GB", "512 gb", "0.5Ti", ".5T", "524288Mi", "549755813888B"],
)
def test_a_size_means_the_same_in_every_setting_and_flag(text):
    sizes = [key for key, rule in (schema.TOP | schema.STORE).items() if re.search("_[gm]b$", key)]
    pipeline = {"store_pipeline": "Cache|Mooncake|Posix", "master_server_address": "host:1"}
    read = read_mapping(OURS | pipeline | dict.fromkeys(sizes, text)).as_mapping()
    assert {key: read[key] for key in sizes if key in read} == {
        "posix_capacity_gb": 512,
        "cache_buffer_capacity_gb": 512,
        "global_segment_size_gb": 512,
        "trace_capacity_gb": 512,
        "io_buffer_mb": 512 << 10,
    }
    assert store.size(text) == bench.size(text) == 512 * GIB


@pytest.mark.parametrize("text", ["1,5G", "-1G", "G", "5 GG", "5Gx", "nan", "5i", "9E", "1e999G"])
def test_text_that_is_not_a_size_is_refused(text):
    assert "a size such as 500Gi" in error_of(posix_capacity_gb=text)


def test_a_size_is_never_rounded_or_taken_for_blocks(capsys):
    assert "a whole number of MiB" in error_of(io_buffer_mb="1500Ki")
    with pytest.raises(SystemExit):
        main(["replay", "trace", "--capacity", "500Gi"])
    assert "give a number of blocks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "action", [["ls"], ["explain"], ["scrub"], ["prune", "--max-size", "500Gi"]], ids=lambda a: a[0]
)
def test_the_store_tools_take_directories_as_the_setting_does(run, action):
    for index, root in enumerate(("a", "b", "c:d")):
        fan = Path(root, "ucm-adapt-v1", str(index) * 32, "000")
        fan.mkdir(parents=True)
        (block := fan / f"{'0' * 64}.0.0").touch()
        used = block.stat().st_mtime - 3600 * index  # `ls` sorts by age, so no two may tie
        os.utime(block, (used, used))
    options = ["--format", "json", *(["--dry-run"] if action[0] in ("scrub", "prune") else [])]
    apart = json.loads(run("store", *action, "a", "b", "c:d", *options))
    joined = json.loads(run("store", *action, "a:b", "c:d", *options))
    assert len(joined.get("namespaces") or joined["damaged"]) == 3
    assert re.sub(r'_s": [\d.e-]+', "", json.dumps(joined)) == re.sub(
        r'_s": [\d.e-]+', "", json.dumps(apart)
    )
    assert 'cannot use "gone"' in run("store", *action, "a:gone", status=2)


def test_bench_measures_each_directory_of_a_list(run):
    Path("more").mkdir()
    tiny = ["--block-size", "16Ki", "--total-size", "32Ki", "--rounds", "1", "--format", "json"]
    reports = json.loads(run("bench", "kv:more", *tiny))
    assert [report["directory"] for report in reports] == ["kv", "more"]


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("s3://bucket/kv", "mount that storage"),
        ("GS://bucket", "mount that storage"),
        ("nfs://host/export", "mount that storage"),
        ("file:///mnt/kv", "without file://"),
        ("mooncakestore://host:50051", "master_server_address"),
        ("redis://user:secret@host:6379", "master_server_address"),
    ],
)
def test_a_url_is_never_taken_for_a_directory(run, url, advice):
    errors = [error_of(storage_backends=value) for value in (url, f"/kv:{url}", ["/kv", url])]
    errors += [run(*command, url, status=2) for command in (["store", "ls"], ["bench"])]
    assert all("storage_backends" in each for each in errors)
    for key in ("trace_directory", "cache_policy_directory"):
        errors.append(error_of(**{key: url}))
        assert f"{key} takes a directory, not a URL" in errors[-1]
    assert all(advice in each and "secret" not in each for each in errors)
    assert "not a URL" in run("config", url, status=2)


def test_a_servers_address_is_never_taken_for_a_directory():
    assert "mount that storage" in error_of(storage_backends="10.0.0.1:/export/kv")
    assert "master_server_address" in error_of(storage_backends="master:50051")
    Path("kv.old").mkdir()
    assert len(read_mapping({"storage_backends": "kv.old:/kv"}).store.storage_backends) == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("max_local_disk_size", '"posix_capacity_gb"'),
        ("chunk_size", 'use "chunk_tokens"'),
        ("page_size", "--page-size"),
        ("lmcache.max_local_cpu_size", '"cache_buffer_capacity_gb"'),
        ("LMCACHE_LOCAL_DISK", '"storage_backends"'),
        ("max_local_disk_sze", '"posix_capacity_gb"'),
        ("cpu_bytes_to_use", '"cache_buffer_capacity_gb"'),
        ("shared_storage_path", '"storage_backends"'),
        ("eviction_policy", '"cache_policy"'),
        ("max_size", '"posix_capacity_gb"'),
        ("extra_backend_tag", '"cache_namespace"'),
        ("master_server_addr", '"master_server_address", with a store_pipeline such as "Moon'),
        ("ssd_cache_gb", '"posix_capacity_gb"'),
        ("tokens_per_block", "--page-size"),
        ("kv_role", "beside kv_connector_extra_config"),
    ],
)
def test_another_products_key_leads_to_ours(theirs, ours):
    assert ours in error_of(**{theirs: 1})


def test_a_whole_file_of_another_product_gets_one_error_for_all_its_keys():
    lines = error_of(chunk_size=256, local_disk="/kv", max_local_disk_size=5).splitlines()
    assert len(lines) == 3 and all("LMCache" in line for line in lines)


def test_advice_never_leads_to_a_key_that_has_no_effect():
    from ucm_adapt.config import other_products

    rules = schema.TOP | schema.STORE
    unsupported = {key for key, rule in rules.items() if isinstance(rule, schema.Unsupported)}
    assert not other_products.KEYS.keys() & rules.keys()
    assert {each.ours for each in other_products.KEYS.values()} - {
        None
    } <= rules.keys() - unsupported
    for key in [
        *other_products.KEYS,
        *(key[:-1] for key in unsupported),
        *(f"{key}s" for key in unsupported),
    ]:
        advice = error_of(**{key: 1}).partition("; ")[2]
        assert not unsupported & set(re.findall(r"\w+", advice)), key
    with pytest.raises(ConfigError, match=r'with a store_pipeline such as "Cache\|Posix"'):
        read_mapping(OURS | {"max_local_cpu_size": 5}, pipeline="Posix")


def test_an_error_is_one_line_for_an_engine_that_logs_it():
    assert error_of(**{"a\nERROR \x1b[2J": 1}).isprintable()
    assert error_of(io_direct="\x85\u2028").isprintable()
