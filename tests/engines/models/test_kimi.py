"""Kimi's linear attention keeps a state beside MLA's latents, and a hit restores both."""

import importlib.util

import pytest

from tests.engines.support.restarts import check_restart

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

KINDS = ["kimi linear"]
if importlib.util.find_spec("vllm.models.kimi_k3"):
    KINDS.append("kimi k3")


@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_restores_the_state_and_the_latents(model_of, store, kind, use_layerwise):
    check_restart(model_of(kind), store, settings={"use_layerwise": use_layerwise})
