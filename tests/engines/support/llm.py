"""Runs a real vLLM `LLM` in the test's process, and checks its answers against transformers."""

import contextlib
import logging
import re
import time
from unittest import mock

from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.cpu_engines.in_process import DEFAULTS, in_process, starting_here
from tests.cpu_engines.models import Answer, reference
from tests.engines.support.harness import ucm
from ucm_adapt.log import logger


class _Lines(logging.Handler):
    """Collects the messages of a log."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def configure(model, kv_transfer, **flags):
    """Builds the `VllmConfig`, which is all that a front end does before it starts an engine."""
    transfer = KVTransferConfig(**kv_transfer)
    with starting_here():
        args = EngineArgs(str(model), kv_transfer_config=transfer, **DEFAULTS | flags)
        return args.create_engine_config()


def generate(llm, prompt, count, image=None, **options):
    """Returns `count` greedy tokens and their log-probabilities, for tokens or a whole prompt."""
    request = dict(prompt) if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
    if image is not None:
        request["multi_modal_data"] = {"image": image}
    sampling = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(request, sampling, use_tqdm=False, **options)[0].outputs
    chosen = zip(output.logprobs, output.token_ids, strict=True)
    return Answer(list(output.token_ids), [each[token].logprob for each, token in chosen])


def settle(llm):
    """Steps the engine until its saves are written, as a server's loop would."""
    core, give_up = llm.llm_engine.engine_core.engine_core, time.monotonic() + 60
    while core.scheduler.has_requests() or core.batch_queue:
        assert time.monotonic() < give_up, "the engine is stuck"
        core.step_fn()


class CheckedLLM:
    """An `LLM` with our connector, its model's directory, and the lines that we have logged."""

    def __init__(self, llm, model, log):
        self.llm, self.model, self.log = llm, model, log
        self.core = llm.llm_engine.engine_core.engine_core
        self.alignment = self.core.scheduler.block_size
        self.transfers = get_kv_transfer_group()._worker.transfers

    def ask(self, prompt, count=3, *, image=None, settle=True, **options):
        """Returns the answer, and the number of blocks that hit in the store."""
        answer = generate(self.llm, prompt, count, image, **options)
        if settle:
            self.settle()
        hits = re.findall(r"hit external: (\d+)", "\n".join(self.log))
        return answer, int(hits[-1])

    def correct_hits(self, prompt, count=3, *, like=None, image=None, **options):
        """Returns the blocks that hit, after checking the answer against transformers.

        `like` is the model to compare with, if that is not the engine's own.
        """
        answer, hits = self.ask(prompt, count, image=image, **options)
        expected = reference(like or self.model, prompt, count, image)
        assert answer.matches(expected), (answer, expected)
        return hits

    def settle(self):
        settle(self.llm)


@contextlib.contextmanager
def running_llm(model, store, settings=(), **llm_args):
    """Runs a `CheckedLLM` on `store`. `settings` go to the connector, and `llm_args` to vLLM."""
    config, log = KVTransferConfig(**ucm(store, **dict(settings))), _Lines()
    logger.addHandler(log)
    try:
        with (
            _leaving_transformers_unchanged(llm_args),
            in_process(model, kv_transfer_config=config, **llm_args) as llm,
        ):
            yield CheckedLLM(llm, model, log.lines)
    finally:
        logger.removeHandler(log)


def _leaving_transformers_unchanged(llm_args):
    """Keeps vLLM's Transformers backend from preparing transformers' own class for compilation.

    vLLM changes that class for good. In older releases it can then be built only inside an engine,
    but these tests also build it for their reference answers. They never compile a model.
    """
    if llm_args.get("model_impl") != "transformers":
        return contextlib.nullcontext()
    decorator = "vllm.model_executor.models.transformers.base.support_torch_compile"
    return mock.patch(decorator, lambda **options: lambda cls: cls)
