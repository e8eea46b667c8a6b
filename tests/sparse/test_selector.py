"""Which blocks the selector chooses, over single steps and whole schedules."""

import math
import random

import pytest
import torch

from tests.sparse.paged import BLOCK, CHANNELS, HEADS, LAYERS, Paged, decode, prefill
from ucm_adapt.sparse import step
from ucm_adapt.sparse.esa import ESA

LONG = 40 * BLOCK + 3


def queries(count=1):
    return torch.randn(count, HEADS, CHANNELS)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str
)
def test_the_block_with_the_highest_logit_is_chosen_in_a_mixed_batch(name, device, dtype):
    paged = Paged(name, device, dtype, sparse_ratio=0.1)
    paged.begin("long", "prefill", "short")
    query = queries(7)
    paged.plant("long", 17, query[5])
    paged.plant("short", 4, query[6])
    rows = [prefill("prefill", 99, 5), decode("long", LONG), decode("short", 32 * BLOCK)]
    chosen = paged.step(rows, query)
    assert chosen["prefill"] == [list(range(7))] * LAYERS
    assert chosen["short"] == [[0, 4, 30, 31]] * LAYERS
    assert all(len(layer) == 5 and {0, 17, 39, 40} < set(layer) for layer in chosen["long"])


@pytest.mark.parametrize("seed", range(6))
def test_any_schedule_keeps_the_budget_the_windows_and_the_order(name, device, seed, monkeypatch):
    monkeypatch.setattr(step, "SCORED_TOKENS_AT_ONCE", 60 * BLOCK)
    monkeypatch.setattr(step, "SUMMARISED_TOKENS_AT_ONCE", 20 * BLOCK)
    rng = random.Random(seed)
    ratio, first, latest = [0, 0.1, 0.3, 0.5, 0.9, 1][seed], seed % 3, rng.randint(1, 3)
    paged = Paged(name, device, sparse_ratio=ratio, init_window_sz=first, local_window_sz=latest)
    lengths = {"anchor": 20 * BLOCK}
    paged.begin("anchor")
    for _ in range(40):
        request = rng.choice("abcd")
        if request not in lengths:
            lengths[request] = rng.randrange(1, 40 * BLOCK)
            paged.begin(request)
        elif rng.random() < 0.3:
            del lengths[request]
            paged.finish(request)
        batch = [each for each in lengths if each == "anchor" or rng.random() < 0.8]
        rng.shuffle(batch)
        lengths |= {each: lengths[each] + 1 for each in batch}
        for request, layers in paged.step([decode(r, lengths[r]) for r in batch]).items():
            every = list(range(-(-lengths[request] // BLOCK)))
            kept = max(math.ceil(len(every) * ratio - 1e-9), first + latest)
            for chosen in layers:
                assert chosen == sorted(set(chosen))
                assert len(chosen) == (len(every) if len(every) < 4 else min(kept, len(every)))
                assert set(every[:first] + every[-latest:]) <= set(chosen) <= set(every)


def test_a_requests_choice_does_not_depend_on_its_batch(name, device):
    query, choices = queries(3), []
    for others in ([], [decode("b", 47 * BLOCK), decode("c", 9 * BLOCK)]):
        torch.manual_seed(1)
        paged = Paged(name, device)
        paged.begin("a", "b", "c")
        choices.append(paged.step([decode("a", 30 * BLOCK), *others], query)["a"])
    assert choices[0] == choices[1]


def test_a_choice_is_kept_for_the_stride_or_until_a_new_block(name, device):
    paged = Paged(name, device, retrieval_stride=6)
    paged.begin("a")
    choices = [paged.step([decode("a", 40 * BLOCK + offset)]) for offset in range(1, 25)]
    assert [i for i in range(1, 24) if choices[i] != choices[i - 1]] == [6, 12, 16, 22]


def test_a_block_that_was_decoded_can_be_retrieved_later(name, device):
    paged = Paged(name, device, sparse_ratio=0.1)
    paged.begin("a")
    query = queries()
    paged.step([decode("a", 30 * BLOCK + 1)])
    paged.plant("a", 30, query)
    for block in range(31, 35):
        chosen = paged.step([decode("a", block * BLOCK + 1)], query)
    assert chosen["a"] == [[0, 30, 33, 34]] * LAYERS


def test_reused_blocks_are_summarised_afresh(name, device):
    paged = Paged(name, device, sparse_ratio=0.1)
    query = queries()
    for position in (7, 21):
        paged.cache.normal_()
        paged.begin("a")
        paged.plant("a", position, query)
        assert paged.step([decode("a", 35 * BLOCK)], query)["a"] == [[0, position, 33, 34]] * LAYERS
        paged.finish("a")


def test_prefills_and_short_requests_are_left_alone(name, device):
    paged = Paged(name, device, min_blocks=10)
    paged.begin("a", "b")
    rows = [prefill("a", LONG, 1), decode("b", 9 * BLOCK)]
    assert paged.narrow(rows, paged.inputs(rows)) == [None] * LAYERS
    assert len(paged.step([decode("b", 9 * BLOCK + 1)])["b"][0]) == 3


def test_nan_keys_cannot_displace_a_window(name, device):
    paged = Paged(name, device)
    paged.cache.fill_(math.nan)
    paged.begin("a", "b")
    for chosen in paged.step([decode("a", LONG), decode("b", 20 * BLOCK)])["b"]:
        assert len(set(chosen)) == 6 and {0, 18, 19} < set(chosen) < set(range(20))


def test_every_hook_of_a_method_is_called_in_order(device):
    called = []
    hooks = "begin_request begin_step before_layer after_layer finish_step finish_request"
    listeners = {hook: lambda *_, hook=hook: called.append(hook) for hook in hooks.split()}
    paged = Paged(type("Listener", (ESA,), listeners)(), device)
    paged.begin("a")
    rows = [prefill("a", 9, 9)]
    paged.selector.begin_step(rows)
    paged.selector.before_layer(0, *paged.inputs(rows))
    paged.selector.after_layer(0, queries(9))
    paged.selector.finish_step()
    paged.finish("a")
    assert called == hooks.split()
