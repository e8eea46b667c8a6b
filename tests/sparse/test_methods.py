"""How well each built-in method estimates the true attention logits."""

import pytest
import torch

from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.sparse.gsa import _count_bits


def estimate_and_truth(name, device, channels=64, **options):
    """Returns the estimates, [query heads, blocks], and the logits, [query heads, blocks, tokens].

    The random keys have a common offset, as a real model's keys do.
    """
    keys = torch.randn(800, 2, 16, channels, device=device) + 5
    query = torch.randn(1, 2, 3, channels, device=device)
    chosen = method.load(SparseConfig(name, options=options))
    estimate = chosen.score(query, *(part[None] for part in chosen.summarise(keys)))
    logits = torch.einsum("hgc,bhtc->hgbt", query[0], keys)
    return estimate[0].flatten(0, 1), logits.flatten(0, 1)


def test_esa_scores_a_block_by_its_mean_logit(device):
    estimate, logits = estimate_and_truth("ESA", device)
    torch.testing.assert_close(estimate, logits.mean(dim=2), atol=1e-3, rtol=0)


def test_kvstar_with_nothing_pruned_or_merged_finds_the_highest_logit(device):
    options = {"blk_repre_dim_prune_ratio": 1, "blk_repre_inner_token_merge": 1}
    estimate, logits = estimate_and_truth("KVStarMultiStep", device, **options)
    torch.testing.assert_close(estimate, logits.amax(dim=2), atol=1e-3, rtol=0)


@pytest.mark.parametrize("channels", [32, 64, 96, 128])
@pytest.mark.parametrize("name", ["GSA", "KVStarMultiStep"])
def test_finer_summaries_follow_the_highest_logit_beyond_the_mean(name, device, channels):
    estimate, logits = estimate_and_truth(name, device, channels)
    beyond = torch.stack([estimate, logits.amax(dim=2)]) - logits.mean(dim=2)
    beyond -= beyond.mean(dim=2, keepdim=True)
    assert beyond.flatten(1).corrcoef()[0, 1] > 0.07  # That is five standard errors.


def test_bits_are_counted_in_every_part_of_a_word(device):
    words = torch.randint(-(2**63), 2**63 - 1, (500, 2))
    words[:2] = torch.tensor([[-1, -1], [0, -(2**63)]])
    expected = [sum((word % 2**64).bit_count() for word in pair) for pair in words.tolist()]
    assert _count_bits(words.to(device)).tolist() == expected


def test_a_merge_that_does_not_divide_a_block_is_refused(device):
    with pytest.raises(ConfigError, match="merge is 3, which does not divide the 16 tokens"):
        estimate_and_truth("KVStarMultiStep", device, blk_repre_inner_token_merge=3)
