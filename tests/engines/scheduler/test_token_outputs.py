"""vLLM's outputs for each prompt token are the same with our connector as without it."""

import errno

import pytest
from vllm import SamplingParams

from tests.engines.support.harness import BLOCK, is_selected, ucm
from tests.engines.support.llm import configure, running_llm
from tests.engines.support.oracle import prompt
from ucm_adapt.errors import UnsupportedError

PROMPT = prompt(6 * BLOCK + 5)
ROUTING = {"enable_return_routed_experts": True}

pytestmark = pytest.mark.usefixtures("patched")


def scoring(start):
    """Returns sampling options that ask for prompt log-probabilities.

    Where the release allows it, the request can have a local hit on the tokens before `start`.
    """
    if "prompt_logprob_start" not in SamplingParams.__struct_fields__:
        return {"prompt_logprobs": 0}
    return {"prompt_logprobs": 0, "prompt_logprob_start": start, "skip_reading_prefix_cache": False}


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_scoring_request_keeps_off_the_blocks_of_a_load_that_may_fail(start, async_scheduling):
    start().answer(PROMPT)
    engine = start(use_layerwise=True, prefix_caching=True, async_scheduling=async_scheduling)
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.add(PROMPT, 3)
    scored = engine.add(PROMPT, 3, sampling=scoring(4 * BLOCK))
    engine.await_lookups()
    engine.drain()  # This checks every token.
    assert scored.cached_tokens <= 4 * BLOCK


def test_a_request_that_skips_the_cache_is_deferred_and_keeps_its_limit(start, monkeypatch):
    engine = start(prefix_caching=True)
    engine.answer(PROMPT)
    job = engine.add(PROMPT, sampling={"prompt_logprobs": 0})
    with monkeypatch.context() as patch:
        patch.setattr(
            "ucm_adapt.vllm.scheduler.remote_kv_waits.RemoteKVWaits.must_yield", lambda *_: True
        )
        for _ in range(2):
            engine.step()
        assert not job.computed_tokens
    engine.drain()
    assert job.cached_tokens == 0


def routing(engine, tokens, **sampling):
    options = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, **sampling)
    (output,) = engine.llm.generate({"prompt_token_ids": tokens}, options, use_tqdm=False)
    engine.settle()
    return output.outputs[0].routed_experts.tolist(), output.num_cached_tokens


@pytest.mark.full
def test_routed_experts_are_a_requests_own_or_are_refused(model_of, store):
    model = model_of("experts")
    if is_selected("routing_from_model_config") or is_selected("routing_without_hit_check"):
        with pytest.raises((ValueError, UnsupportedError), match="--enable-return-routed-experts"):
            configure(model, ucm(store), **ROUTING)
        return
    with running_llm(model, store, {"use_layerwise": True}, **ROUTING) as engine:
        assert any("whole blocks" in line and "routed experts" in line for line in engine.log)
        rows, _ = routing(engine, PROMPT)
        assert len(rows) == len(PROMPT) + 1
        for tokens in (prompt(len(PROMPT), seed=1), PROMPT):
            assert engine.llm.reset_prefix_cache()
            again, _ = routing(engine, tokens)
        assert again == rows
    with running_llm(model, store, **ROUTING) as restarted:
        assert routing(restarted, PROMPT) == (rows, 0)
        assert restarted.llm.reset_prefix_cache()
        last, _ = routing(restarted, PROMPT, routed_experts_prompt_start=6 * BLOCK)
        assert last == rows[6 * BLOCK :]


if is_selected("routing_with_shared_objects"):

    def test_routed_experts_as_shared_objects_are_refused(model_of, store):
        from vllm.config import AuxOutputConfig

        objects = ROUTING | {"object_key_prefix": "start-1"}
        with pytest.raises(UnsupportedError, match=r"routed-experts.*object_key_prefix"):
            configure(model_of("experts"), ucm(store), aux_output_config=AuxOutputConfig(**objects))
