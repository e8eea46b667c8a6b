"""The three starts of vLLM that each architecture gets.

`cold` has ucm-adapt and an empty store, `uncached` runs without ucm-adapt, and `restarted` has
ucm-adapt and the store that `cold` filled.
"""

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
from tests.engines.support.harness import ucm
from tests.engines.support.llm import settle

# The whole blocks in each prompt, which also has 3 more tokens. The "equal" prompt is the one that
# is stored.
BLOCKS = {"longer": 6, "equal": 5, "shorter": 3}
_ANSWER_TOKENS = 2
_SETTINGS = {"cache_buffer_capacity_gb": 0.1}
_LAUNCH = {"max_model_len": CONTEXT, "max_logprobs": -1, "language_model_only": True}


@dataclass
class Reply:
    """What the engine made of one prompt."""

    logprobs: torch.Tensor  # One row for each generated token, over the whole vocabulary.
    hit_tokens: int


class _Engine:
    """An in-process vLLM engine, which uses ucm-adapt only if it is given a store."""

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
        """Send the prompt that `BLOCKS` has under `name`.

        vLLM's prefix cache and our memory tier are emptied first, so any hit comes from files.
        """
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

        # Count as a hit only what the engine did not compute, so that a failed load is no hit.
        with mock.patch.object(self._scheduler, "schedule", counting):
            (output,) = self._llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
            settle(self._llm)
        steps = output.outputs[0].logprobs
        logprobs = [[step[token].logprob for token in sorted(step)] for step in steps]
        return Reply(torch.tensor(logprobs), length + count - 1 - sum(computed))


@starting_here()
def uncached(model, launch):
    """Return the number of tokens in a block, and the reply to each prompt."""
    engine = _Engine(model, launch)
    replies = {name: engine.ask(name) for name in BLOCKS}
    if any(reply.logprobs.isnan().any() for reply in replies.values()):
        raise ValueError("its log-probabilities are not numbers")
    return engine.block_tokens, replies


@starting_here()
def cold(model, launch, store):
    """Store the "equal" prompt, and return the reply to it."""
    engine = _Engine(model, launch, store)
    reply = engine.ask("equal", 1)
    if engine.has_states:
        # A state is saved only where a prompt ends or diverges from a stored prompt. Without this
        # request, the shorter prompt would find no state after the restart.
        engine.ask("shorter", 1)
    return reply


@starting_here()
def restarted(model, launch, store):
    """Return the reply to each prompt, and the replies on wrong KV.

    The latter map each cache group to the reply to the "equal" prompt with that group's KV zeroed.
    """
    engine = _Engine(model, launch, store)
    # The longer prompt comes last, because it adds blocks to the store.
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
    """Map the id of each namespace in the store to its fields."""
    manifests = store.glob("ucm-adapt-v2/*/*.json")
    return {path.parent.name: json.loads(path.read_text())["fields"] for path in manifests}
