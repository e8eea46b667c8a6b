"""A whole engine in this process, with its real model runner, checked against transformers."""

import contextlib
import logging
import re
import time

from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.cpu_engines.in_process import DEFAULTS, in_process, starting_here
from tests.cpu_engines.models import Answer, reference
from tests.engines.support.harness import ucm
from ucm_adapt.log import logger


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def configure(model, kv_transfer, **flags):
    """All that a front end does before it starts an engine."""
    transfer = KVTransferConfig(**kv_transfer)
    with starting_here():
        args = EngineArgs(str(model), kv_transfer_config=transfer, **DEFAULTS | flags)
        return args.create_engine_config()


def generate(llm, prompt, count, image=None, **options):
    request = {"prompt_token_ids": prompt}
    if image is not None:
        request["multi_modal_data"] = {"image": image}
    sampling = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(request, sampling, use_tqdm=False, **options)[0].outputs
    chosen = zip(output.logprobs, output.token_ids, strict=True)
    return Answer(list(output.token_ids), [each[token].logprob for each, token in chosen])


def settle(llm):
    """Step until the saves are written, as a server's loop does."""
    core, give_up = llm.llm_engine.engine_core.engine_core, time.monotonic() + 60
    while core.scheduler.has_requests() or core.batch_queue:
        assert time.monotonic() < give_up, "the engine is stuck"
        core.step_fn()


class CheckedLLM:
    def __init__(self, llm, model, log):
        self.llm, self.model, self.log = llm, model, log
        self.core = llm.llm_engine.engine_core.engine_core
        self.alignment = self.core.scheduler.block_size
        self.transfers = get_kv_transfer_group()._worker.transfers

    def ask(self, prompt, count=3, *, image=None, settle=True, **options):
        """The answer, and the blocks that we offered for it."""
        answer = generate(self.llm, prompt, count, image, **options)
        if settle:
            self.settle()
        hits = re.findall(r"hit external: (\d+)", "\n".join(self.log))
        return answer, int(hits[-1])

    def correct_hits(self, prompt, count=3, *, like=None, image=None, **options):
        answer, hits = self.ask(prompt, count, image=image, **options)
        expected = reference(like or self.model, prompt, count, image)
        assert answer.matches(expected), (answer, expected)
        return hits

    def settle(self):
        settle(self.llm)


@contextlib.contextmanager
def running_llm(model, store, settings=(), **llm_args):
    config, log = KVTransferConfig(**ucm(store, **dict(settings))), _Lines()
    logger.addHandler(log)
    try:
        with in_process(model, kv_transfer_config=config, **llm_args) as llm:
            yield CheckedLLM(llm, model, log.lines)
    finally:
        logger.removeHandler(log)
