"""Expert load balancing (EPLB) moves weights between ranks, and changes no KV."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import prompt
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.llm import generate, settle
from ucm_adapt.model.fingerprint import fingerprint_model

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

PROMPT = prompt(2 * BLOCK + 1)


class AllowsBalancing:
    def __getattr__(self, name):
        is_asked_for_balancing = name in ("supports_eplb", "is_cuda_alike")
        return (lambda: True) if is_asked_for_balancing else getattr(current_platform, name)


@contextlib.contextmanager
def balancing(model, store):
    """Two forked ranks with the release's own balancer, which vLLM allows only on a GPU."""
    flags = {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "enable_eplb": True,
        "eplb_config": {"use_async": False, "communicator": "torch_gloo", "step_interval": 10**6},
        "kv_transfer_config": KVTransferConfig(**ucm(store)),
    }
    cleanup_dist_env_and_memory()  # or the workers would inherit this process's groups
    with (
        # The CPU's V1 runner has no balancer.
        mock.patch.dict(
            "os.environ", VLLM_WORKER_MULTIPROC_METHOD="fork", VLLM_USE_V2_MODEL_RUNNER="1"
        ),
        mock.patch("vllm.config.parallel.current_platform", AllowsBalancing()),
        # The CPU's kernel cannot route to another rank's experts, and no answer is compared here.
        mock.patch("vllm_on_cpu.experts.fused_moe", lambda output, *inputs: output.zero_()),
        in_process(model, **flags) as llm,
    ):
        yield llm


def rebalance(worker):
    """Rebalances under a load that separates the first two experts, which start on one rank."""
    balancer, model = worker.model_runner.eplb_state, worker.get_model()
    before = fingerprint_model(model)
    for state in balancer.model_states.values():
        state.expert_load_window[:] = torch.tensor([1000, 900, 2, 1])
    timer = mock.Mock(**{"return_value.elapsed_time.return_value": 0})
    with (
        mock.patch("torch.Event", timer),
        mock.patch.multiple("torch.cuda", Event=timer, current_stream=mock.Mock()),
    ):
        balancer.rearrange()
    return fingerprint_model(model) != before


def scale_an_expert(worker):
    if worker.rank == 1:
        worker.get_model().expert_weights[-1][0][1].data.mul_(2)


def exchange_two_experts(worker):
    for experts in worker.get_model().expert_weights[0]:
        experts.data.copy_(experts.flip(0))


def scale_another_weight(worker):
    next(worker.get_model().parameters()).data.mul_(2)


@pytest.mark.parametrize("change", [scale_an_expert, exchange_two_experts, scale_another_weight])
def test_moved_experts_keep_the_namespace_and_changed_weights_leave_it(model_of, store, change):
    with balancing(model_of("experts"), store) as llm:
        planner = llm.llm_engine.engine_core.engine_core.scheduler.connector._scheduler.planner

        def namespace_after_a_request():
            assert planner._must_recheck_weights
            generate(llm, PROMPT, 2)
            settle(llm)
            assert not planner._must_recheck_weights
            return planner.namespace

        shared = planner.namespace
        assert llm.collective_rpc(rebalance) == [True, True]
        assert namespace_after_a_request() == shared
        llm.collective_rpc(change)
        assert namespace_after_a_request() != shared
