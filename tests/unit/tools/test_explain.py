"""How `store explain` and a new server's log name the differences between two namespaces."""

import json

import pytest

from ucm_adapt.cli import main
from ucm_adapt.compat.settings.table import Key, Treatment, table_of
from ucm_adapt.keys import Namespace
from ucm_adapt.store import manifests, names
from ucm_adapt.store.field_labels import label_of


def rank(**changes):
    return {"weights": "aa", "attention_backends": ["FLASH"], "kv_layout": ["2 x a"]} | changes


def launch(engine="vllm 1.0", sizes=(1, 1), notes=True, **changes):
    """Returns a server's namespace. With `notes`, the manifest also names the parallel sizes."""
    fields = {
        "engine": engine,
        "cache_namespace": "",
        "block_tokens": 16,
        "dtype": "half",
        "quantization": [None, None],
        "model_config": {"model_type": "llama", "rope_theta": 1},
        "ranks": [rank(weights=f"{sizes} {n}") for n in range(sizes[0] * sizes[1])],
    }
    named = zip(("tensor_parallel_size", "pipeline_parallel_size"), sizes, strict=True)
    return Namespace.of(fields | changes, first_written_for="m", **dict(named if notes else ()))


def write_manifest(root, namespace, text):
    directory = root / names.TOP / namespace
    directory.mkdir(parents=True)
    (directory / names.MANIFEST).write_text(text)


@pytest.fixture
def reasons(tmp_path, capsys, caplog):
    def reasons(ours, theirs):
        for namespace in (ours, theirs):
            write_manifest(tmp_path, namespace.id.hex(), namespace.manifest)
        assert main(["store", "explain", str(tmp_path), "--namespace", ours.id.hex()]) == 0
        lines = [line.strip() for line in capsys.readouterr().out.splitlines()[2:]]
        manifests.log_near_match(str(tmp_path), ours.id.hex(), ours.manifest)
        assert f"because {'; '.join(lines[:6])}" in caplog.text
        return lines

    return reasons


@pytest.mark.parametrize(
    ("ours", "theirs", "first"),
    [
        (launch(sizes=(2, 1)), launch(), "--tensor-parallel-size is 2, not 1"),
        (launch(sizes=(2, 1)), launch(notes=False), "--tensor-parallel-size is 2, not 1"),
        (launch(sizes=(2, 2)), launch(sizes=(2, 1)), "--pipeline-parallel-size is 2, not 1"),
        (launch(sizes=(2, 1)), launch(sizes=(1, 2)), "--tensor-parallel-size is 2, not 1"),
        (
            launch(sizes=(4, 1)),
            launch(sizes=(2, 1), notes=False),
            "--tensor-parallel-size times --pipeline-parallel-size is 4, not 2",
        ),
        (launch(block_tokens=32), launch(), "--block-size is 32, not 16"),
        (launch("sglang 1", block_tokens=1), launch("sglang 1"), "--page-size is 1, not 16"),
        (launch(quantization=["fp8", None]), launch(), '--quantization is "fp8", not null'),
        (launch(kv_cache_dtype="fp8", ranks=[rank()]), launch(), '--kv-cache-dtype is "fp8"'),
        (launch(ranks=[rank(attention_backends=["TRITON"])]), launch(), "--attention-backend is"),
        (launch(max_model_len=9), launch(max_model_len=8), "--max-model-len is 9, not 8"),
        (
            launch(draft=["eagle", 3, {}]),
            launch(draft=["eagle", 2, {}]),
            "num_speculative_tokens in",
        ),
        (launch(ranks=[rank()]), launch(), 'the fingerprint of the weights is "aa"'),
        (
            launch(model_config={"model_type": "llama", "rope_theta": 2}),
            launch(),
            "rope_theta in config.json or --hf-overrides is 2, not 1",
        ),
        (launch(settings={"ModelConfig.model_impl": "x"}), launch(), '--model-impl is "x", not'),
        (launch(), launch(settings={"VLLM_X": "1"}), "the variable VLLM_X is"),
        (launch("sglang 1", settings={"a_b": 1}), launch("sglang 1"), "--a-b is 1, not"),
        (launch(max_model_len_is_fitted=True), launch(), "--max-model-len auto is true"),
        (
            launch(ranks=[rank(attn_temperature_tuning=True)]),
            launch(),
            "attn_temperature_tuning, from --max-model-len",
        ),
        (
            launch(ranks=[rank(derived_model_config={"scale": 2})]),
            launch(),
            "scale, as the model works it out, is 2",
        ),
    ],
    ids=range(20),
)
def test_a_difference_has_the_name_that_the_user_knows(reasons, ours, theirs, first):
    assert reasons(ours, theirs)[0].startswith(first)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_setting_that_the_table_keys_is_named_by_its_flag(engine):
    table = table_of(engine)
    keyed = {
        entry.setting
        for entry, rule in table.rules.items()
        if (rule.treatment, rule.by, rule.into) == (Treatment.KEYED, None, Key.NAMESPACE)
    }
    assert keyed
    for setting in keyed:
        within = setting.replace("AttentionConfig", "--attention-config")
        assert label_of(f"settings.{setting}", engine) in {table.flag(setting), within} - {setting}


def test_sglangs_parallel_size_is_named_once(reasons):
    two = launch("sglang 1", (2, 1), notes=False, attention_ranks=2)
    one = launch("sglang 1", notes=False, attention_ranks=1)
    assert reasons(two, one) == ["--tp-size is 2, not 1"]


def test_a_cause_comes_before_what_follows_from_it(reasons):
    other = launch(
        "vllm 2.0",
        block_tokens=32,
        dtype="float",
        model_config={"model_type": "qwen", "rope_theta": 2},
        ranks=[rank(kv_layout=["2 x b"])],
    )
    assert [line.partition(" is ")[0] for line in reasons(other, launch())] == [
        "the engine",
        "model_type in the model's configuration",
        "--dtype",
        "--block-size",
        "rope_theta in config.json or --hf-overrides",
        "the fingerprint of the weights",
        "the KV layout",
    ]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (lambda: "[" * 500 + "]" * 500, "the limit of 32 levels"),
        (lambda: json.dumps([0] * 600_000), "the limit of 500,000"),
        (lambda: json.dumps("x" * (17 << 20)), "the limit of 16 MiB"),
    ],
    ids=range(3),
)
def test_a_manifest_past_a_limit_is_not_compared(tmp_path, capsys, value, problem):
    write_manifest(tmp_path, "0" * 32, launch().manifest)
    write_manifest(tmp_path, "1" * 32, f'{{"fields": {{"dtype": {value()}}}}}')
    assert main(["store", "explain", str(tmp_path)]) == 0
    assert problem in capsys.readouterr().out
