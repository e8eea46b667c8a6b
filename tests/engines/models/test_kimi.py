"""Kimi's linear attention keeps a state beside MLA's latents, and a hit restores both."""

import importlib.util
from pathlib import Path

import pytest

from tests.cpu_engines.flagships import llm_args_of
from tests.engines.support.restarts import check_restart

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

KINDS = ["kimi linear"]
if k3 := importlib.util.find_spec("vllm.models.kimi_k3"):
    KINDS.append("kimi k3")
    if Path(k3.origin).with_name("common").joinpath("dsa_cache.py").exists():
        KINDS.append("kimi k3.1")


@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_restores_the_state_and_the_latents(model_of, store, kind, use_layerwise):
    settings = {"use_layerwise": use_layerwise}
    caches = check_restart(model_of(kind), store, settings=settings, **llm_args_of(kind))
    assert any("indexer" in name for name in caches) is (kind == "kimi k3.1")
