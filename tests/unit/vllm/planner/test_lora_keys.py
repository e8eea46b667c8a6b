"""The keys that the ranks' reports of a LoRA adapter give, in each format."""

from ucm_adapt.vllm.planner.inputs import LoraAdapter
from ucm_adapt.vllm.planner.lora_keys import LoraKeys

LORA = LoraAdapter(id=7, name="poet", source=None)
A, B, C, D = (bytes([value]) * 32 for value in range(4))


def key_of(*reports):
    keys = LoraKeys(len(reports))
    keys.update((rank, LORA.id, report) for rank, report in enumerate(reports))
    return keys.key(LORA)


def test_ranks_that_read_one_checkpoint_have_its_digest_whatever_their_number():
    assert key_of(A + C).checkpoint == key_of(A + C, B + C).checkpoint == C
    assert key_of(A + C, B + C).digests == (A, B)


def test_ranks_that_read_different_tensors_have_a_key_that_covers_each():
    reports = [(A + C, A + D), (A + D, A + C), (A + C, A + C), (A + D, A + D)]
    assert len({key_of(*each).checkpoint for each in reports}) == len(reports)
