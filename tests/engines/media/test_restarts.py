"""Each modality hits after a restart, with the log-probabilities of an uncached run."""

import pytest
from vllm import SamplingParams

from tests.block_files import block_files, forge_zeroed_kv, group_of
from tests.cpu_engines.in_process import in_process
from tests.engines.support.llm import generate, running_llm
from tests.engines.support.media_prompts import AFTER, BEFORE, PROMPTS
from tests.engines.support.restarts import caches_of

QUICK = "qwen3-omni audio in video"


def length_of(llm, request):
    """How many tokens the prompt has once its placeholder is expanded."""
    return len(
        llm.generate(request, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt_token_ids
    )


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == QUICK else pytest.mark.full) for n in PROMPTS]
)
def test_a_hit_covers_the_same_item_and_ends_at_another(model_of, store, name):
    case = PROMPTS[name]
    model = model_of(case.kind)
    same, other = case.build(model), case.build(model, seed=1)
    brief = case.build(model, after=[1])
    with in_process(model, **case.llm_args) as uncached:
        expected = [generate(uncached, each, 3) for each in (same, other, brief)]
        length = length_of(uncached, same)
    assert not expected[0].matches(expected[1])

    with running_llm(model, store, **case.llm_args) as cold:
        assert cold.ask(same, 1)[1] == 0
        caches = caches_of(cold)
        for (group, cache), parts in caches.items():
            before = set(block_files(store))
            assert cold.ask(same | {"cache_salt": f"{group} {cache}"}, 1)[1] == 0
            for path in set(block_files(store)) - before:
                if group_of(path) == group:
                    forge_zeroed_kv(path, parts)

    with running_llm(model, store, **case.llm_args) as restarted:
        block = restarted.alignment
        # The last of these hits ends inside the item, whose rest is then encoded and computed.
        ends = length - 1, len(BEFORE), length - len(AFTER)
        assert ends[2] % block > 1
        for request, wanted, end in zip((same, other, brief), expected, ends, strict=True):
            answer, hits = restarted.ask(request)
            assert hits == end // block and answer.matches(wanted), (end, answer, wanted)
        for group, cache in caches:
            answer, hits = restarted.ask(same | {"cache_salt": f"{group} {cache}"})
            assert hits == ends[0] // block and not answer.matches(expected[0]), cache
