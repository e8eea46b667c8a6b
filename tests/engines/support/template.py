"""Boots one real vLLM engine, whose parts the harness copies for each of its own engines.

That way the harness uses the installed release's real configuration, cache groups and KV layout,
and the tests pay for vLLM's slow start only once for each kind of model.
"""

import copy
import dataclasses
import functools
import math
from unittest import mock

import torch
from vllm import LLM
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

from tests.cpu_engines.in_process import DEFAULTS, starting_here
from tests.cpu_engines.server import connector
from ucm_adapt.vllm.connector import UCMConnector

# Every `LLM` is kept alive, because collecting one destroys the process groups that all of them
# share.
_engines = []


@dataclasses.dataclass
class Template:
    """The parts of a real engine that has started, and that serves no request."""

    llm: LLM
    core: object
    worker: object
    scheduler_kv_config: object
    worker_kv_config: object
    tensors: dict  # The KV tensors by layer name, in the order in which the model runs them.
    block_size: int  # The scheduler's block size, which is the alignment.

    @classmethod
    def boot(cls, model, blocks=512, **llm_args):
        """Starts vLLM on `model`, and records the KV tensors that it gives to the connector."""
        with (
            starting_here(),
            mock.patch.object(
                UCMConnector,
                "register_kv_caches",
                autospec=True,
                side_effect=UCMConnector.register_kv_caches,
            ) as spy,
            # A template serves no request, so it needs no patches.
            mock.patch("ucm_adapt.vllm.startup.support.require_patches"),
        ):
            # An earlier template's process groups can lack the one that experts need.
            cleanup_dist_env_and_memory()
            in_memory = connector({"store_pipeline": "Cache"}, "ucm_adapt.vllm")
            llm_args |= {"kv_transfer_config": KVTransferConfig(**in_memory), "max_num_seqs": 128}
            llm = LLM(str(model), **DEFAULTS | {"num_gpu_blocks_override": blocks} | llm_args)
        _engines.append(llm)
        worker_connector, tensors = spy.call_args.args
        core = llm.llm_engine.engine_core.engine_core
        core.scheduler.connector.shutdown()
        ensure_kv_transfer_shutdown()
        layers = core.vllm_config.compilation_config.static_forward_context
        return cls(
            llm,
            core,
            core.model_executor.driver_worker,
            core.scheduler.kv_cache_config,
            worker_connector._kv_cache_config,
            {name: tensors[name] for name in layers if name in tensors},
            core.scheduler.block_size,
        )

    def with_group_of(self, other, layer):
        """Returns a template that also has the cache group in which `other` keeps `layer`."""

        def joined(ours, theirs):
            (group,) = (g for g in theirs.kv_cache_groups if layer in g.layer_names)
            return dataclasses.replace(ours, kv_cache_groups=[*ours.kv_cache_groups, group])

        worker_kv_config = joined(self.worker_kv_config, other.worker_kv_config)
        added = worker_kv_config.kv_cache_groups[-1].layer_names
        for name in added:
            self._layers[name] = other._layers[name]
        return dataclasses.replace(
            self,
            scheduler_kv_config=joined(self.scheduler_kv_config, other.scheduler_kv_config),
            worker_kv_config=worker_kv_config,
            tensors=self.tensors | {name: other.tensors[name] for name in added},
            block_size=math.lcm(self.block_size, other.block_size),
        )

    def configure(self, kv_transfer, changes):
        """Returns a copy of the `VllmConfig`, with `changes` such as {"cache_config.x": 1}."""
        config = copy.copy(self.core.vllm_config)
        for part in ("model", "cache", "scheduler", "parallel", "attention", "compilation"):
            setattr(config, f"{part}_config", copy.copy(getattr(config, f"{part}_config")))
        config.kv_transfer_config = KVTransferConfig(**kv_transfer)
        for path, value in changes.items():
            *owners, name = path.split(".")
            object.__setattr__(functools.reduce(getattr, owners, config), name, value)
        return config

    def empty_tensors(self):
        """Returns new KV tensors with the real ones' strides and shared storage, full of NaN."""
        storages = {}

        def like(tensor):
            if isinstance(tensor, list):
                return [like(piece) for piece in tensor]
            old = tensor.untyped_storage()
            if old.data_ptr() not in storages:
                filled = torch.full((old.nbytes(),), 0xFF, dtype=torch.uint8)
                storages[old.data_ptr()] = filled.untyped_storage()
            place = (tensor.storage_offset(), tensor.shape, tensor.stride())
            return torch.empty(0, dtype=tensor.dtype).set_(storages[old.data_ptr()], *place)

        return {name: like(tensor) for name, tensor in self.tensors.items()}

    @property
    def _layers(self):
        return self.core.vllm_config.compilation_config.static_forward_context
