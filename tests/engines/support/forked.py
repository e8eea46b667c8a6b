"""Runs a real `LLM` with several ranks. Its scheduler is in the test's process, which they fork."""

import contextlib
from unittest import mock

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory

from tests.cpu_engines.in_process import in_process
from tests.cpu_engines.models import Answer
from tests.engines.support.harness import ucm
from tests.engines.support.llm import settle

ANSWER_TOKENS = 3


class ForkedLLM:
    def __init__(self, llm):
        self.llm = llm
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    @property
    def planner(self):
        return self.scheduler.connector._scheduler.planner

    def ask(self, prompt, count=ANSWER_TOKENS):
        """Returns the greedy answer, and how many tokens of the prompt came from the store."""
        assert self.scheduler.reset_prefix_cache()
        sampling = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)
        (result,) = self.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        settle(self.llm)
        (output,) = result.outputs
        chosen = zip(output.logprobs, output.token_ids, strict=True)
        answer = Answer(list(output.token_ids), [each[token].logprob for each, token in chosen])
        return answer, result.num_cached_tokens


@contextlib.contextmanager
def forked_llm(model, store, settings=(), **llm_args):
    """Runs a `ForkedLLM` on `store`. `settings` go to the connector, and `llm_args` to vLLM."""
    config = KVTransferConfig(**ucm(store, **dict(settings)))
    cleanup_dist_env_and_memory()  # or the workers would inherit this process's groups
    # On a CPU, the V1 model runner has neither context parallelism nor a load balancer.
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    with (
        mock.patch.dict("os.environ", variables),
        in_process(model, kv_transfer_config=config, **llm_args) as llm,
    ):
        yield ForkedLLM(llm)
