"""Models that have a ring beside recurrent states and a compressed indexer.

Their kernels have no stand-ins, so the oracle runs on their tensors, with the real scheduler.
"""

import pytest

from tests.architectures.checkpoints import make_checkpoint
from tests.block_files import block_files, chunk_file, flip_a_byte, group_of
from tests.engines.support.harness import is_selected
from tests.engines.support.oracle import prompt
from tests.engines.support.template import Template

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("patched")]

ARCHITECTURES = ["Glm5NextForConditionalGeneration", "Qwen4ExpForCausalLM"]


@pytest.fixture(params=ARCHITECTURES)
def template(request, tmp_path):
    make_checkpoint(request.param, model := tmp_path / "model")
    llm_args = {"dtype": "bfloat16", "language_model_only": True}
    return Template.boot(model, blocks=200, **llm_args)


# Older releases cannot build these models at the test's sizes, or without a GPU.
if is_selected("groups_by_manager"):

    def test_a_hit_and_a_failed_load_both_leave_the_ring_to_the_engine(start, store, template):
        alignment, groups = template.block_size, template.scheduler_kv_config.kv_cache_groups
        tokens = prompt(alignment + 5)
        start().answer(tokens)
        stored = {*map(group_of, block_files(store))}
        assert len(stored) == len(groups) - 1
        assert start().answer(tokens, 20).cached_tokens == alignment
        for group in stored:
            flip_a_byte(chunk_file(store, tokens[:alignment], group))
            assert start().answer(tokens, 3).cached_tokens == 0
