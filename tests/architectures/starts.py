"""The three starts of an engine: with us on an empty store, without us, and with us again."""

import json
import os
import random
from dataclasses import dataclass
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

from tests.architectures.configs import CONTEXT, VOCABULARY
from tests.block_files import block_files, forge_zeroed_kv
from tests.cpu_engines.in_process import DEFAULTS, starting_here
from tests.engines.harness import ucm
from tests.engines.whole import settle

# In whole blocks. Each prompt has a few tokens more, and the equal one is what is stored.
BLOCKS = {"longer": 6, "equal": 5, "shorter": 3}
_ANSWER_TOKENS = 2
_SETTINGS = {"cache_buffer_capacity_gb": 0.1}
_LAUNCH = {"max_model_len": CONTEXT, "max_logprobs": -1, "language_model_only": True}


@dataclass
class Reply:
    logprobs: torch.Tensor  # of the whole vocabulary, for each token of the answer
    hit_tokens: int


class _Engine:
    def __init__(self, model, launch, store=None):
        arguments = DEFAULTS | _LAUNCH | launch
        os.environ["ENABLE_UCM_PATCH"] = "1" if store else "0"
        if store:
            arguments["kv_transfer_config"] = KVTransferConfig(**ucm(store, **_SETTINGS))
        self._llm = LLM(str(model), **arguments)
        self._scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        self._store = store
        self.block_tokens = self._scheduler.block_size
        self.has_states = self._scheduler.kv_cache_config.has_mamba_layers

    def ask(self, name, count=_ANSWER_TOKENS):
        """With vLLM's own cache and our memory tier empty, so that a hit comes from files."""
        assert self._llm.reset_prefix_cache(reset_connector=bool(self._store))
        length = BLOCKS[name] * self.block_tokens + 3
        prompt = random.Random(0).choices(range(16, VOCABULARY // 2), k=length)
        sampling = SamplingParams(
            max_tokens=count, temperature=0, ignore_eos=True, logprobs=-1, detokenize=False
        )
        computed, schedule = [], self._scheduler.schedule

        def counting(*args, **kwargs):
            step = schedule(*args, **kwargs)
            computed.append(step.total_num_scheduled_tokens)
            return step

        # A hit is what the engine did not compute, so a load that failed does not count as one.
        with mock.patch.object(self._scheduler, "schedule", counting):
            (output,) = self._llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
            settle(self._llm)
        steps = output.outputs[0].logprobs
        logprobs = [[step[token].logprob for token in sorted(step)] for step in steps]
        return Reply(torch.tensor(logprobs), length + count - 1 - sum(computed))


@starting_here()
def uncached(model, launch):
    """The size of a block, and the reply to each prompt."""
    engine = _Engine(model, launch)
    replies = {name: engine.ask(name) for name in BLOCKS}
    if any(reply.logprobs.isnan().any() for reply in replies.values()):
        raise ValueError("its log-probabilities are not numbers")
    return engine.block_tokens, replies


@starting_here()
def cold(model, launch, store):
    engine = _Engine(model, launch, store)
    reply = engine.ask("equal", 1)
    if engine.has_states:  # a state is kept only where a prompt ends or parts from another
        engine.ask("shorter", 1)
    return reply


@starting_here()
def restarted(model, launch, store):
    """The reply to each prompt, and to the equal one with each cache group's KV zeroed in turn."""
    engine = _Engine(model, launch, store)
    # The longer prompt comes last, since it adds to the store.
    replies = {name: engine.ask(name) for name in ("shorter", "equal", "longer")}
    groups = {}
    for path in block_files(store):
        groups.setdefault(path.name.split(".")[1], []).append(path)
    zeroed = {}
    for group, paths in sorted(groups.items()):
        sound = {path: path.read_bytes() for path in paths}
        for path in paths:
            forge_zeroed_kv(path)
        zeroed[group] = engine.ask("equal", 1)
        for path, content in sound.items():
            path.write_bytes(content)
    return replies, zeroed


def namespaces(store):
    """The fields of each namespace in the store, by its id."""
    manifests = store.glob("ucm-adapt-v1/*/*.json")
    return {path.parent.name: json.loads(path.read_text())["fields"] for path in manifests}
