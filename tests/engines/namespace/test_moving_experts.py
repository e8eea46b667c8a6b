"""Expert load balancing (EPLB) moves weights between ranks, and changes no KV."""

import contextlib
import itertools
from unittest import mock

import pytest
from vllm.platforms import current_platform

from tests.cpu_engines.models import prompt, reference
from tests.engines.support.forked import ANSWER_TOKENS, forked_llm
from tests.engines.support.harness import BLOCK
from ucm_adapt.model.fingerprint import fingerprint_model

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

HIT = 2 * BLOCK
BEFORE, AFTER = prompt(HIT + 1, "before"), prompt(HIT + 1, "after")


class AllowsBalancing:
    def __getattr__(self, name):
        is_asked_for_balancing = name in ("supports_eplb", "is_cuda_alike")
        return (lambda: True) if is_asked_for_balancing else getattr(current_platform, name)


@contextlib.contextmanager
def balancing(model, store, **balancer):
    """Two ranks with the release's own balancer, which vLLM allows only on a GPU."""
    flags = {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "enable_eplb": True,
        "eplb_config": {"communicator": "torch_gloo", "step_interval": 8, "window_size": 8}
        | balancer,
    }
    with (
        mock.patch("vllm.config.parallel.current_platform", AllowsBalancing()),
        forked_llm(model, store, **flags) as llm,
    ):
        yield llm


def fingerprint(worker):
    return fingerprint_model(worker.get_model())


def serve_until_experts_have_moved(server, initial):
    """Sends short prompts, which store nothing, until each rank's fingerprint is a new one."""
    for seed in itertools.count():
        now = server.llm.collective_rpc(fingerprint)
        if all(old != new for old, new in zip(initial, now, strict=True)):
            return
        assert seed < 30, "the balancer moves no expert"
        server.ask(prompt(3, seed), 8)


def correct_hit(server, model, tokens):
    answer, cached = server.ask(tokens)
    assert answer.matches(reference(model, tokens, ANSWER_TOKENS))
    return cached


def scale_an_expert(worker):
    if worker.rank == 1:
        worker.get_model().expert_weights[-1][0][1].data.mul_(2)


def exchange_two_experts(worker):
    for experts in worker.get_model().expert_weights[0]:
        experts.data.copy_(experts.flip(0))


def scale_another_weight(worker):
    next(worker.get_model().parameters()).data.mul_(2)


@pytest.mark.parametrize(
    ("use_async", "redundant", "change"),
    [
        (False, 0, exchange_two_experts),
        (False, 2, scale_another_weight),
        (True, 2, scale_an_expert),
    ],
)
def test_moved_experts_keep_the_namespace_and_changed_weights_leave_it(
    model_of, store, use_async, redundant, change
):
    model = model_of("experts")
    balancer = {"use_async": use_async, "num_redundant_experts": redundant}
    with balancing(model, store, **balancer) as server:
        shared, initial = server.planner.namespace, server.llm.collective_rpc(fingerprint)
        assert correct_hit(server, model, BEFORE) == 0
        serve_until_experts_have_moved(server, initial)

        assert server.planner._must_recheck_weights  # The last call may have changed them.
        assert correct_hit(server, model, BEFORE) == HIT
        assert not server.planner._must_recheck_weights
        assert correct_hit(server, model, AFTER) == 0
        assert server.planner.namespace == shared

        server.llm.collective_rpc(change)
        server.ask(BEFORE)
        assert server.planner.namespace != shared
        assert server.ask(AFTER)[1] == 0

    if use_async:  # A new server has its experts where they were at first.
        with balancing(model, store, **balancer) as other:
            assert correct_hit(other, model, AFTER) == HIT
