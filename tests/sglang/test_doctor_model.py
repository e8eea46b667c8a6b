"""`ucm-adapt doctor --model`, held against real starts of SGLang."""

import re

import pytest

from tests import most_served
from tests.cpu_engines.sglang_server import backend
from tests.doctor_verdicts import run, verdict_of
from tests.scenarios.doctor_model import BadLaunches
from tests.sglang.launching import log_of_failed, serve

BFLOAT16 = ("--dtype", "bfloat16")


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("dense", 2),
        pytest.param("mla", 1, marks=pytest.mark.full),
        pytest.param("short convolution", 1, marks=pytest.mark.full),
    ],
)
def test_the_sizes_are_those_of_a_real_start(model_of, store, tmp_path, kind, ranks):
    model, hybrid = model_of(kind), kind == "short convolution"
    with serve(model, store, *BFLOAT16, ranks=ranks, hybrid=hybrid) as server:
        tokens, sizes = re.search(r"pages of (\d+) tokens and ([\d +]+) bytes", server.log).groups()
    page, *states = map(int, sizes.split("+"))
    (untouched := tmp_path / "untouched").mkdir()

    ours = backend({"storage_backends": str(untouched)})
    # The variable is one that every test server has.
    verdict = verdict_of(
        model, *BFLOAT16, "--tp-size", ranks, *ours, SGLANG_MAMBA_CONV_DTYPE="float32"
    )

    assert (verdict["outcome"], verdict["status"]) == ("cached", 0), verdict["reason"]
    assert verdict["token_bytes"] == page * ranks // int(tokens)
    assert verdict["state_bytes"] == sum(states)
    assert not any(untouched.iterdir())


@pytest.mark.full
def test_a_huge_model_in_stages_counts_every_layer_and_a_head_once(tmp_path):
    model = most_served.write_config(most_served.named("Llama 3.3 70B"), tmp_path)
    status, text = run(model, "--tp-size", 16, "--pp-size", 2, "--nnodes", 4, "--hicache-size", 500)

    assert status == 0, text
    assert "the kv pool: 320.0 KiB, and 40.0 KiB on a rank" in text


@pytest.mark.full
def test_a_flag_is_refused_in_the_words_of_a_real_start(model, store):
    flag = "--enable-return-routed-experts"
    verdict = verdict_of(model, *BFLOAT16, *backend({"storage_backends": str(store)}), flag)

    assert (verdict["outcome"], verdict["status"]) == ("refused", 1)
    assert flag in verdict["reason"]
    assert verdict["reason"] in log_of_failed(serve(model, store, flag))


@pytest.mark.full
def test_a_decode_server_that_offloads_is_cached(model, store):
    offload = ("--disaggregation-mode", "decode", "--disaggregation-decode-enable-offload-kvcache")
    ours = backend({"storage_backends": str(store), "prefetch_threshold": 16})
    for flags in ((), ours):
        verdict = verdict_of(model, *BFLOAT16, *offload, *flags)
        assert verdict["outcome"] == "cached" and verdict["token_bytes"], verdict["reason"]


@pytest.mark.full
def test_a_launch_with_another_backend_bypasses(model):
    status, text = run(model, "--enable-hierarchical-cache", "--hicache-storage-backend", "file")

    assert status == 1
    assert "--hicache-storage-backend file is not our backend\nThis launch would bypass" in text


class TestBadLaunches(BadLaunches):
    pass
