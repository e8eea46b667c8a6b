"""A simulated server: vLLM's real scheduler and a real connector, with a clock for a GPU.

The loop follows `EngineCore.step_with_batch_queue`. As on a GPU, a step is scheduled and handed to
the worker while the one before it runs, so the CPU's work costs no time unless the GPU runs dry.
Time is not scaled.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, ActiveKVConnector
from vllm_on_cpu import offload

from benchmarks.fleet import hardware
from benchmarks.fleet.contenders import Contender, Ours
from benchmarks.fleet.hardware import GPU, Gpu, Storage
from benchmarks.fleet.requests import Answer, Arrival
from benchmarks.fleet.storage import modelled
from tests.cpu_engines.models import make_model
from tests.engines.support.harness import patches
from tests.engines.support.template import Template
from ucm_adapt.tools.bench.workload import BenchError

# vLLM sleeps this long after a step that computes nothing.
_IDLE_S = 0.001
_STEPS_IN_FLIGHT = 2
_SAMPLED_TOKEN = 0

_template: Template


def boot(scratch: Path) -> None:
    """Starts the real vLLM whose configuration and KV layout every `Server` copies."""
    global _template
    model = make_model(
        scratch / "tiny",
        num_hidden_layers=1,
        num_key_value_heads=1,
        head_dim=hardware.TINY_TOKEN_BYTES // (2 * torch.float32.itemsize),
        max_position_embeddings=hardware.MAX_TOKENS,
    )
    _template = Template.boot(
        model,
        hardware.GPU_BLOCKS,
        block_size=hardware.BLOCK_TOKENS,
        kv_cache_memory_bytes=hardware.GPU_CACHE_BYTES // hardware.SCALE,
        max_model_len=hardware.MAX_TOKENS,
        max_num_batched_tokens=hardware.STEP_TOKENS,
    )
    offload.install()


@contextlib.contextmanager
def serving(
    contender: Contender, directory: Path, storage: Storage | None, gpu: Gpu = GPU
) -> Iterator[Server]:
    """Starts a server with empty memory, whose store in `directory` behaves like `storage`."""
    with contextlib.ExitStack() as stack:
        if isinstance(contender, Ours):
            stack.enter_context(patches())
        # The model starts first, to see every file that is opened. It also stops first, so that
        # the shutdown does not wait for a slow link.
        model = stack.enter_context(contextlib.ExitStack())
        if storage is not None:
            model.enter_context(modelled(directory, storage, contender.header_bytes))
        server = Server(contender.kv_transfer(directory), gpu)
        stack.callback(server.close)
        stack.callback(model.close)
        yield server


class _Step(NamedTuple):
    """A step that the GPU will have run at `ends_at`, when `take` adds the ended transfers."""

    scheduled: SchedulerOutput
    output: ModelRunnerOutput
    ends_at: float
    take: Callable[[ModelRunnerOutput], None] | None


class Server:
    """One scheduler and one worker, whose loop runs only inside `serve` and `settle`."""

    def __init__(self, kv_transfer: dict[str, Any] | None, gpu: Gpu) -> None:
        self._gpu = gpu
        self.served_s = 0.0  # The length of the last `serve`.
        self.gpu_busy_s = 0.0
        self.computed_tokens = 0
        # The time between steps that were meant to run back to back.
        self.gpu_starved_s = 0.0
        self._gpu_free_at = 0.0
        self._steps: collections.deque[_Step] = collections.deque()
        self._ids = itertools.count()
        self._open: dict[str, tuple[float, Answer]] = {}
        self._without_token: set[str] = set()

        self.worker_connector, self._runner, handshake = None, NO_OP_KV_CONNECTOR, None
        if kv_transfer is not None:
            config = _configure(kv_transfer)
            kv_config = _template.worker_kv_config
            self.worker_connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, kv_config
            )
            self._tensors = _template.empty_tensors()
            with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.worker_connector):
                stream = torch.Stream("cpu")
                self._runner = ActiveKVConnector(config, kv_config, self._tensors, stream)
                handshake = _template.worker.get_kv_connector_handshake_metadata()
        self.scheduler = AsyncScheduler(
            vllm_config=_configure(kv_transfer),
            kv_cache_config=copy.copy(_template.scheduler_kv_config),
            structured_output_manager=_template.core.structured_output_manager,
            block_size=_template.block_size,
            hash_block_size=_template.core.scheduler.hash_block_size,
        )
        if handshake:
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshake)

    def serve(
        self, arrivals: Sequence[Arrival], limit_s: float = 600, *, to_the_end: bool = True
    ) -> list[Answer]:
        """Runs until every request has its last token, or else its first, or for `limit_s`.

        `arrivals` are in the order of their times.
        """
        answers = [Answer() for _ in arrivals]
        # vLLM hashes a request on another thread than the engine's, so that is not timed.
        coming = collections.deque(
            zip(arrivals, map(self._request, arrivals), answers, strict=True)
        )
        start = time.monotonic()
        awaited = self._open if to_the_end else self._without_token
        while (coming or awaited) and (elapsed := time.monotonic() - start) < limit_s:
            while coming and coming[0][0].at_s <= elapsed:
                arrival, request, answer = coming.popleft()
                self._open[request.request_id] = start + arrival.at_s, answer
                self._without_token.add(request.request_id)
                request.arrival_time = time.time()
                self.scheduler.add_request(request)
            if self._has_work():
                self._step()
            else:
                time.sleep(min(coming[0][0].at_s, limit_s) - elapsed)
        self.served_s = time.monotonic() - start
        return answers

    def settle(self, limit_s: float = 600) -> None:
        """Runs until the engine is idle, which is when its saves have ended."""
        give_up = time.monotonic() + limit_s
        while self._has_work():
            if time.monotonic() > give_up:
                raise BenchError(f"the simulated server is still busy after {limit_s} s")
            self._step()

    def forget(self) -> None:
        """Settles, and empties the GPU's prefix cache. The connector keeps all that it has."""
        self.settle()
        if not self.scheduler.reset_prefix_cache():
            raise BenchError("vLLM refused to reset its prefix cache")

    def close(self) -> None:
        for connector in (self.scheduler.connector, self.worker_connector):
            if connector is not None:
                connector.shutdown()

    def _request(self, arrival: Arrival) -> Request:
        return Request(
            request_id=str(next(self._ids)),
            prompt_token_ids=list(arrival.prompt),
            sampling_params=SamplingParams(max_tokens=arrival.new_tokens, ignore_eos=True),
            pooling_params=None,
            block_hasher=_template.core.request_block_hasher,
        )

    def _has_work(self) -> bool:
        return bool(self._steps) or self.scheduler.has_requests()

    def _step(self) -> None:
        computes = may_schedule_more = False
        if self.scheduler.should_schedule():
            scheduled = self.scheduler.schedule()
            self._steps.append(self._launch(scheduled))
            computes = scheduled.total_num_scheduled_tokens > 0
            may_schedule_more = len(self._steps) < _STEPS_IN_FLIGHT and (
                computes or self.scheduler.should_schedule()
            )
        if self._steps and not may_schedule_more:
            self._finish(self._steps.popleft())
        if not computes and self.scheduler.has_requests():
            time.sleep(_IDLE_S)

    def _launch(self, scheduled: SchedulerOutput) -> _Step:
        """Does what vLLM's model runner does, which returns before the GPU has run the step."""
        self._runner.handle_preemptions(scheduled)
        if not scheduled.total_num_scheduled_tokens:
            return _Step(scheduled, self._runner.no_forward(scheduled), 0, None)

        self._runner.pre_forward(scheduled)
        sampled, decoding_context = [], 0
        for request_id, count in scheduled.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            sampled.append([] if request.is_prefill_chunk else [_SAMPLED_TOKEN])
            if count == 1:
                decoding_context += request.num_computed_tokens
            if (answer := self._open[request_id][1]).cached_tokens is None:
                answer.cached_tokens = request.num_computed_tokens - count
        seconds = self._gpu.seconds(scheduled.total_num_scheduled_tokens, decoding_context)
        starts_at = max(self._gpu_free_at, time.monotonic())
        if self._steps and self._steps[-1].scheduled.total_num_scheduled_tokens:
            self.gpu_starved_s += starts_at - self._gpu_free_at
        self._gpu_free_at = starts_at + seconds
        self.gpu_busy_s += seconds
        self.computed_tokens += scheduled.total_num_scheduled_tokens
        self._runner.finish_forward()

        output = ModelRunnerOutput(
            req_ids=list(scheduled.num_scheduled_tokens), sampled_token_ids=sampled
        )
        output.kv_connector_output = self._runner.post_forward(scheduled.finished_req_ids)
        return _Step(scheduled, output, self._gpu_free_at, self._runner.transfer_results_taker())

    def _finish(self, step: _Step) -> None:
        time.sleep(max(step.ends_at - time.monotonic(), 0))
        if step.take is not None:
            step.take(step.output)
        outputs = self.scheduler.update_from_output(step.scheduled, step.output)
        now = time.monotonic()
        for output in itertools.chain.from_iterable(each.outputs for each in outputs.values()):
            arrived_at, answer = self._open[output.request_id]
            answer.new_tokens += len(output.new_token_ids)
            if answer.first_token_s is None and output.new_token_ids:
                answer.first_token_s = now - arrived_at
                self._without_token.remove(output.request_id)
            if output.finished:
                answer.last_token_s = now - arrived_at
                del self._open[output.request_id]


def _configure(kv_transfer: dict[str, Any] | None) -> Any:
    changes = {
        "scheduler_config.async_scheduling": True,
        "scheduler_config.max_num_seqs": hardware.MAX_RUNNING,
    }
    if kv_transfer is None:
        return _template.configure({}, changes | {"kv_transfer_config": None})
    return _template.configure(kv_transfer, changes)
