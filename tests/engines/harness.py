"""The release's real scheduler, cache manager and connector glue, over real tensors and no model.

One real engine is booted, to learn how this release configures itself and lays out its KV. Each
`Engine` is a copy of those parts, which starts in milliseconds.
"""

import collections
import contextlib
import copy
import functools
import itertools
import os
import time
from dataclasses import dataclass
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from tests.cpu_engines.server import connector
from tests.engines.oracle import Sequence
from ucm_adapt.compat import matrix
from ucm_adapt.compat.activation import activate, deactivate
from ucm_adapt.store import Faults, Store
from ucm_adapt.vllm.connector import UCMConnector

BLOCK = 16


def ucm(directory, **settings):
    """A connector's launch configuration. Slow test machines must not turn hits into misses."""
    defaults = {"storage_backends": str(directory), "lookup_timeout_ms": 30_000, "io_direct": False}
    # Probes would add to the file operations that tests count.
    defaults["store_health"] = {"health_check_interval_s": 3600}
    return connector(defaults | settings, "ucm_adapt.vllm")


@contextlib.contextmanager
def patches():
    activate("vllm")
    try:
        yield
    finally:
        deactivate("vllm")


def is_needed(module, patch):
    ranges = matrix.load()["vllm"].modules[module]
    return patch in matrix.selected(ranges, matrix.installed_release("vllm"))


@dataclass
class Template:
    llm: LLM
    core: object
    worker: object
    worker_kv_config: object
    tensors: dict

    @classmethod
    def boot(cls, model, directory, kv_bytes=12 << 20):
        register = UCMConnector.register_kv_caches
        with (
            mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
            mock.patch.object(
                UCMConnector, "register_kv_caches", autospec=True, side_effect=register
            ) as spy,
        ):
            llm = LLM(
                str(model),
                dtype="float32",
                enforce_eager=True,
                block_size=BLOCK,
                max_model_len=1024,
                kv_cache_memory_bytes=kv_bytes,
                kv_transfer_config=KVTransferConfig(**ucm(directory)),
            )
        half, tensors = spy.call_args.args
        core = llm.llm_engine.engine_core.engine_core
        return cls(llm, core, core.model_executor.driver_worker, half._kv_cache_config, tensors)

    def configure(self, kv_transfer, changes):
        """A copy of the engine's configuration, with changes such as {"cache_config.x": 1}."""
        config = copy.copy(self.core.vllm_config)
        for part in ("model", "cache", "scheduler", "parallel", "attention"):
            setattr(config, f"{part}_config", copy.copy(getattr(config, f"{part}_config")))
        config.kv_transfer_config = KVTransferConfig(**kv_transfer)
        for path, value in changes.items():
            *owners, name = path.split(".")
            object.__setattr__(functools.reduce(getattr, owners, config), name, value)
        return config

    def empty_tensors(self):
        return {
            name: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).fill_(torch.nan)
            for name, t in self.tensors.items()
        }


def _with_faults(half, faults):
    return mock.patch(f"ucm_adapt.vllm.{half}.Store", functools.partial(Store, faults=faults))


class Rank:
    def __init__(self, template, config, tensors):
        self.faults, self.tensors = Faults(), tensors
        with _with_faults("worker", self.faults):
            self.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, template.worker_kv_config
            )
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self.glue = ActiveKVConnector(config, tensors)
            (self.handshake,) = template.worker.get_kv_connector_handshake_metadata().values()

    @property
    def transfers(self):
        return self.connector._worker.transfers

    def execute(self, step, forward, sampled):
        if not step.total_num_scheduled_tokens:
            return copy.copy(self.glue.no_forward(step))
        self.glue.pre_forward(step)
        forward(self.tensors)
        fields = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values())}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {id: index for index, id in enumerate(sampled)}
        output = ModelRunnerOutput(**copy.deepcopy(fields))
        output.kv_connector_output = self.glue.post_forward(step.finished_req_ids)
        if hasattr(self.glue, "transfer_results_taker") and (
            take := self.glue.transfer_results_taker()
        ):
            take(output)
        return output


@dataclass
class Job:
    """A request, and what the model was asked to do for it."""

    request: Request
    sequence: Sequence
    computed: int = 0  # tokens, recomputed ones included
    given: int | None = None  # tokens that were there when it first ran

    @property
    def tokens(self):
        return list(self.request.all_token_ids)


class Engine:
    def __init__(
        self,
        template,
        store,
        *,
        blocks=200,
        ranks=1,
        prefix_caching=False,
        async_scheduling=False,
        chunk=1024,
        changes=(),
        kv_transfer=None,
        tensors=None,
        **settings,
    ):
        self._template = template
        kv_transfer = kv_transfer or ucm(store, **settings)
        changes = {
            "cache_config.num_gpu_blocks": blocks,
            "cache_config.enable_prefix_caching": prefix_caching,
            "parallel_config.tensor_parallel_size": ranks,
            "scheduler_config.async_scheduling": async_scheduling,
            "scheduler_config.max_num_batched_tokens": chunk,
            "scheduler_config.max_num_scheduled_tokens": chunk,
            **dict(changes),
        }
        self.ranks = [
            Rank(
                template,
                template.configure(kv_transfer, changes | {"parallel_config.rank": rank}),
                (tensors or template.empty_tensors)(),
            )
            for rank in range(ranks)
        ]

        self.config = template.configure(kv_transfer, changes)
        kv_config = copy.copy(template.core.scheduler.kv_cache_config)
        kv_config.num_blocks = blocks
        self.lookup_faults = Faults()
        with _with_faults("scheduler", self.lookup_faults):
            self.scheduler = self.config.scheduler_config.get_scheduler_cls()(
                vllm_config=self.config,
                kv_cache_config=kv_config,
                structured_output_manager=template.core.structured_output_manager,
                block_size=BLOCK,
            )
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, number): rank.handshake for number, rank in enumerate(self.ranks)}
        )
        self._aggregator = KVOutputAggregator(ranks)
        self._depth = 2 if async_scheduling else 1
        self._in_flight = collections.deque()
        self._ids = itertools.count()
        self.jobs = {}

    @property
    def faults(self):
        return [self.lookup_faults, *(rank.faults for rank in self.ranks)]

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # less the null block

    def add(self, prompt, new_tokens=1, *, identity=None, sampling=(), id=None, **fields):
        """`identity` stands for whatever, beside its tokens and salt, shapes the request's KV."""
        request = Request(
            request_id=id or f"r{next(self._ids)}",
            prompt_token_ids=list(prompt),
            sampling_params=SamplingParams(
                max_tokens=new_tokens, temperature=0, ignore_eos=True, **dict(sampling)
            ),
            pooling_params=None,
            block_hasher=self._template.core.request_block_hasher,
            **fields,
        )
        sequence = Sequence(prompt, new_tokens, (identity, request.cache_salt))
        self.jobs[request.request_id] = job = Job(request, sequence)
        self.scheduler.add_request(request)
        return job

    def await_lookups(self):
        """Otherwise a request can overtake one whose lookup is slower."""
        for task in self.scheduler.connector._store._open:
            task.wait()

    def abort(self, job):
        self.scheduler.finish_requests(job.request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """One turn of the engine's loop. With async scheduling, results come a turn late."""
        if self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self._in_flight.append((step, self._execute(step)))
            if not step.total_num_scheduled_tokens:
                time.sleep(0.0005)
            if len(self._in_flight) < self._depth:
                return
        if self._in_flight:
            self.scheduler.update_from_output(*self._in_flight.popleft())

    def run_until(self, condition):
        give_up = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < give_up, "the engine is stuck"
            self.step()

    def drain(self):
        """Run as long as the real loop would, and check that nothing is lost or left over."""
        self.run_until(lambda: not self.scheduler.has_requests() and not self._in_flight)
        assert self.used_blocks == 0
        assert not self.scheduler.requests
        ends = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED)
        for job in self.jobs.values():
            assert job.request.status in ends
            assert job.tokens == job.sequence.tokens[: len(job.tokens)]

    def answer(self, *args, **kwargs):
        job = self.add(*args, **kwargs)
        self.drain()
        return job

    def heal(self):
        for faults in self.faults:
            faults.heal()

    def close(self):
        self.heal()
        for half in (self.scheduler.connector, *(rank.connector for rank in self.ranks)):
            half.shutdown()

    def _execute(self, step):
        work, sampled = [], {}
        for request_id, count in step.num_scheduled_tokens.items():
            job = self.jobs[request_id]
            end = job.request.num_computed_tokens
            job.computed += count
            if job.given is None:
                job.given = end - count
            (block_ids,) = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            work.append((job.sequence, block_ids, end - count, end))
            sampled[request_id] = [] if job.request.is_prefill_chunk else [job.sequence.tokens[end]]

        def forward(number, tensors):
            for sequence, *span in work:
                sequence.forward(tensors, number, *span)

        return self._aggregator.aggregate(
            [
                rank.execute(step, functools.partial(forward, number), sampled)
                for number, rank in enumerate(self.ranks)
            ]
        )
