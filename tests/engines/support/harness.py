"""Runs vLLM's real scheduler and KV cache manager with our connector, on real tensors but no model.

An `Engine` is built from the parts of a `Template`, so it starts in milliseconds. The test drives
the engine's loop itself, and the oracle (oracle.py) checks all KV in every step. A typical test is:

    start().answer(tokens)          # Computes the prompt, and saves its blocks.
    job = start().answer(tokens)    # A restart: a new engine on the same store.
    assert job.cached_tokens == 6 * BLOCK
"""

import collections
import contextlib
import copy
import functools
import inspect
import itertools
import time
from dataclasses import dataclass
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from tests.cpu_engines.server import connector
from tests.engines.support.oracle import Model, Sequence, Work
from tests.waiting import wait_for_lookups
from ucm_adapt.compat import matrix
from ucm_adapt.compat.activation import activate, deactivate
from ucm_adapt.compat.registry import PatchModule, modules_for
from ucm_adapt.store import Faults, Store

BLOCK = 16
# These two constructors' parameters differ between releases.
(_STATS_FLAG,) = inspect.signature(Scheduler).parameters.keys() & {"log_stats", "collect_stats"}
_RUNNER_CONNECTOR_PARAMETERS = inspect.signature(ActiveKVConnector).parameters


def ucm(directory, **settings):
    """Returns the `kv_transfer_config` for our connector, with a store in `directory`.

    The lookup timeout is long, so that a slow test machine does not turn hits into misses. A chunk
    is one block, so that short prompts have several files. test_chunks.py and the random schedules
    use larger chunks, and so does every real server.
    """
    defaults = {"storage_backends": str(directory), "lookup_timeout_ms": 30_000, "io_direct": False}
    defaults["chunk_tokens"] = BLOCK
    # Health probes would add to the file operations that tests count.
    defaults["store_health"] = {"health_check_interval_s": 3600}
    return connector(defaults | settings, "ucm_adapt.vllm")


@contextlib.contextmanager
def patches(without=()):
    """Applies every patch that the installed release needs, except those named in `without`."""

    def remaining_modules(*args):
        modules = modules_for(*args)
        return [
            PatchModule(m.name, [p for p in m.patches if p.name not in without]) for m in modules
        ]

    with mock.patch("ucm_adapt.compat.activation.modules_for", remaining_modules):
        activate("vllm")
    try:
        yield
    finally:
        deactivate("vllm")


def is_needed(module, patch):
    """Tells whether the matrix selects that patch for the installed release."""
    ranges = matrix.load()["vllm"].modules[module]
    return patch in matrix.selected(ranges, matrix.installed_release("vllm"))


def is_selected(variant):
    """Tells whether the matrix selects that variant for the installed release."""
    return variant in matrix.selected(
        matrix.load()["vllm"].variants, matrix.installed_release("vllm")
    )


def _with_faults(side, faults):
    """Makes the store that the "scheduler" or the "worker" side opens obey `faults`."""
    return mock.patch(f"ucm_adapt.vllm.{side}.side.Store", functools.partial(Store, faults=faults))


class Rank:
    """One worker: its KV tensors, its worker-side connector, and the oracle as its model.

    `runner_connector` is vLLM's own `ActiveKVConnector`, through which a model runner calls a
    connector. `faults` injects errors and delays into this rank's file operations. The layers in
    `layers_without_hook` run without calling the connector's per-layer hooks.
    """

    model: Model  # `Engine` sets this, since the oracle needs the scheduler's cache managers.

    def __init__(self, template, config, tensors):
        self.faults, self.tensors, self.layers_without_hook = Faults(), tensors, set()
        with _with_faults("worker", self.faults):
            self.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, template.worker_kv_config
            )
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            arguments = {
                "vllm_config": config,
                "kv_cache_config": template.worker_kv_config,
                "kv_caches_dict": tensors,
                "output_copy_stream": torch.Stream("cpu"),
            }
            self.runner_connector = ActiveKVConnector(
                **{name: arguments[name] for name in _RUNNER_CONNECTOR_PARAMETERS}
            )
            (self.handshake,) = template.worker.get_kv_connector_handshake_metadata().values()

    @property
    def transfers(self):
        return self.connector._worker.transfers

    def execute(self, step, work):
        """Does what vLLM's model runner does with the `SchedulerOutput` in `step`."""
        self.model.clear(step.new_block_ids_to_zero or ())
        self.model.copy_blocks(step.kv_cache_block_copies or ())
        if not step.total_num_scheduled_tokens:
            return copy.copy(self.runner_connector.no_forward(step))
        self.model.copy_states_forward(work)
        self.runner_connector.pre_forward(step)
        for layer in self.tensors:
            hooked = layer not in self.layers_without_hook
            if hooked:
                self.connector.wait_for_layer_load(layer)
            self.model.forward(layer, work)
            if hooked:
                self.connector.save_kv_layer(layer, self.tensors[layer], None)
        fields = {"req_ids": list(step.num_scheduled_tokens)}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {id: index for index, id in enumerate(fields["req_ids"])}
        output = ModelRunnerOutput(**fields)
        output.kv_connector_output = self.runner_connector.post_forward(step.finished_req_ids)
        if hasattr(self.runner_connector, "transfer_results_taker") and (
            take := self.runner_connector.transfer_results_taker()
        ):
            take(output)
        return output


@dataclass
class Job:
    """A request, with the harness's record of what was computed for it."""

    request: Request
    sequence: Sequence
    computed_tokens: int = 0  # A token that is computed twice counts twice.
    # The tokens that already had KV, from a local hit or a load, when the request first ran. It is
    # None until then.
    cached_tokens: int | None = None
    params: dict | None = None  # The kv_transfer_params that came with the answer.

    @property
    def tokens(self):
        return list(self.request.all_token_ids)


class Engine:
    """A scheduler and its ranks, with a loop that runs only when the test steps it.

    `blocks` is the size of the KV pool, and `chunk` is the most tokens in one step. Prefix caching
    is off by default, so that every hit comes from the store, unless the model has Mamba layers,
    which need it. `changes` edits vLLM's configuration, as in `Template.configure`. `tensors` is a
    function that makes one rank's KV tensors, and `on_stats` receives the scheduler's stats. Any
    other keyword is a setting of the connector, unless `kv_transfer` gives the whole configuration.
    """

    def __init__(
        self,
        template,
        store,
        *,
        blocks=None,
        ranks=1,
        prefix_caching=None,
        async_scheduling=False,
        chunk=1024,
        changes=(),
        kv_transfer=None,
        tensors=None,
        on_stats=None,
        **settings,
    ):
        self._template, self._on_stats = template, on_stats
        kv_transfer = kv_transfer or ucm(store, **settings)
        blocks = blocks or min(200, template.worker_kv_config.num_blocks)
        if prefix_caching is None:
            prefix_caching = template.scheduler_kv_config.has_mamba_layers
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
        kv_config = copy.copy(template.scheduler_kv_config)
        kv_config.num_blocks = blocks
        self.lookup_faults = Faults()
        with _with_faults("scheduler", self.lookup_faults):
            self.scheduler = self.config.scheduler_config.get_scheduler_cls()(
                vllm_config=self.config,
                kv_cache_config=kv_config,
                structured_output_manager=template.core.structured_output_manager,
                block_size=template.block_size,
                hash_block_size=template.core.scheduler.hash_block_size,
                **{_STATS_FLAG: on_stats is not None},
            )
        managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        for number, rank in enumerate(self.ranks):
            shard = 0 if self.config.model_config.use_mla else number
            groups = template.worker_kv_config.kv_cache_groups
            rank.model = Model(rank.tensors, groups, managers, shard, settings.get("use_layerwise"))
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
        """The fault injectors of the scheduler side's store and of every rank's store."""
        return [self.lookup_faults, *(rank.faults for rank in self.ranks)]

    @property
    def is_mid_step(self):
        """Whether a step has run whose output the scheduler has not received yet."""
        return bool(self._in_flight)

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # The 1 is the null block.

    def add(
        self, prompt, new_tokens=1, *, identity=None, sampling=(), id=None, params=None, **fields
    ):
        """Queues a request, and returns its `Job`.

        `identity` stands for any input other than the tokens and the salt that affects the KV, such
        as a LoRA adapter: the oracle expects different KV for different identities. `params` are
        the request's kv_transfer_params, and `fields` go to vLLM's `Request`.
        """
        if params is not None:
            sampling = dict(sampling, extra_args={"kv_transfer_params": params})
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
        """Waits for all lookups, so that no request overtakes another whose lookup is slower."""
        wait_for_lookups(self.scheduler.connector._scheduler.planner)

    def abort(self, job):
        self.scheduler.finish_requests(job.request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """Runs one iteration of the engine's loop.

        With async scheduling, the scheduler receives a step's output one iteration later.
        """
        if self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self._in_flight.append((step, self._execute(step)))
            if not step.total_num_scheduled_tokens:
                time.sleep(0.0005)
            if len(self._in_flight) < self._depth:
                return
        if self._in_flight:
            for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                for output in outputs.outputs:
                    self.jobs[output.request_id].params = output.kv_transfer_params
                if outputs.scheduler_stats is not None:
                    self._on_stats(outputs.scheduler_stats)

    def run_until(self, condition):
        give_up = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < give_up, "the engine is stuck"
            self.step()

    def drain(self):
        """Steps until the engine is idle, and checks that no block leaked and no token is wrong."""
        self.run_until(lambda: not self.scheduler.has_requests() and not self._in_flight)
        assert self.used_blocks == 0
        assert not self.scheduler.requests
        ends = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED)
        for job in self.jobs.values():
            assert job.request.status in ends
            assert job.tokens == job.sequence.tokens[: len(job.tokens)]

    def answer(self, *args, **kwargs):
        """Adds a request, runs the engine until it is idle, and returns the request's `Job`."""
        job = self.add(*args, **kwargs)
        self.drain()
        return job

    def heal(self):
        """Removes every injected fault."""
        for faults in self.faults:
            faults.heal()

    def close(self):
        self.heal()
        for side in (self.scheduler.connector, *(rank.connector for rank in self.ranks)):
            side.shutdown()

    def _execute(self, step):
        """Runs a scheduled step on every rank, and merges their outputs as vLLM's executor does."""
        work = {}
        for request_id, count in step.num_scheduled_tokens.items():
            job = self.jobs[request_id]
            end = job.request.num_computed_tokens
            job.computed_tokens += count
            if job.cached_tokens is None:
                job.cached_tokens = end - count
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            work[request_id] = Work(job.sequence, tables, end - count, end)
            if replay_start := getattr(job.request, "replay_start", 0):
                replay_end = replay_start + self.scheduler.prefix_replay_tokens
                work[request_id].replay = range(replay_start, replay_end)
        for group, by_request in (getattr(step, "mamba_prefill_checkpoints", None) or {}).items():
            for request_id, checkpoint in by_request.items():
                work[request_id].checkpoints[group] = checkpoint

        outputs = [rank.execute(step, work.values()) for rank in self.ranks]
        sampled = {
            id: [] if self.jobs[id].request.is_prefill_chunk else [each.sample()]
            for id, each in work.items()
        }
        for output in outputs if work else ():
            output.sampled_token_ids = list(sampled.values())
        return self._aggregator.aggregate(outputs)
