"""Layerwise loads, which run inside the forward pass.

The oracle is lenient here: like a real model, it answers wrong KV with wrong tokens.
"""

import errno
from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.platforms import current_platform

from tests.block_files import files_of, flip_a_byte
from tests.cpu_engines.drafts import make_draft
from tests.cpu_engines.in_process import starting_here
from tests.engines.support.harness import BLOCK, patches, ucm
from tests.engines.support.oracle import Work, prompt
from ucm_adapt.store import Outcome
from ucm_adapt.vllm.connector import UCMConnector
from ucm_adapt.vllm.layers import specs
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.worker.side import WorkerSide

PROMPT = prompt(6 * BLOCK + 5)
LAYERS = 3


@pytest.fixture
def layerwise(start, patched):
    start().answer(PROMPT)
    return lambda **options: start(use_layerwise=True, **options)


def first_step(engine, tokens):
    """Returns how many tokens the request computes in the step that admits it."""
    job = engine.add(tokens)
    engine.await_lookups()
    engine.step()
    computed_tokens = job.computed_tokens
    engine.drain()
    return computed_tokens


@pytest.mark.parametrize(("store_pipeline", "opens"), [("Posix", LAYERS), ("Cache|Posix", 1)])
def test_a_partial_hit_is_loaded_in_the_step_that_computes_the_rest(
    layerwise, store_pipeline, opens
):
    engine = layerwise(store_pipeline=store_pipeline)
    before = engine.ranks[0].faults.calls("open")
    assert first_step(engine, PROMPT) == 5
    assert engine.ranks[0].faults.calls("open") - before == 6 * opens


def test_a_layer_runs_while_later_ones_are_still_to_load(layerwise, monkeypatch):
    monkeypatch.setattr("ucm_adapt.vllm.transfer.layerwise.LAYERS_AHEAD", 1)
    engine = layerwise(store_pipeline="Posix")
    rank, opens = engine.ranks[0], []
    before, forward = rank.faults.calls("open"), rank.model.forward
    rank.model.forward = lambda *args: (opens.append(rank.faults.calls("open")), forward(*args))
    engine.answer(PROMPT)
    assert [count - before for count in opens] == [6, 12, 18]


def test_a_hit_larger_than_the_memory_tier_is_still_read_once(layerwise):
    engine = layerwise(cache_buffer_capacity_gb=5 * 24576 / 2**30)
    assert first_step(engine, PROMPT) == 5
    assert engine.ranks[0].faults.calls("read") == 6


SMALL_TIER = {"cache_buffer_capacity_gb": 5 * 24576 / 2**30}  # so that blocks are loaded whole
each_way_of_loading = pytest.mark.parametrize(
    "settings", [{"store_pipeline": "Posix"}, {}, SMALL_TIER], ids=["files", "memory", "whole"]
)


def run_as(rank, order):
    """Makes the rank run its layers in `order`, and slows each of its reads."""
    names = list(rank.tensors)
    rank.tensors = Order(rank.tensors, [names[index] for index in order])
    rank.faults.inject("read", delay_ms=20)


class Order(dict):
    def __init__(self, tensors, names):
        super().__init__(tensors)
        self._names = names

    def __iter__(self):
        return iter(self._names)


@each_way_of_loading
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 0, 2), (1, 2, 0, 1, 2, 0)])
def test_every_layer_waits_in_whatever_order_they_run(layerwise, settings, order):
    engine = layerwise(**settings)
    run_as(engine.ranks[0], order)
    assert first_step(engine, PROMPT) == 5
    assert engine.jobs["r0"].request.num_preemptions == 0


def test_a_pass_reads_ahead_in_the_order_of_the_last(layerwise, monkeypatch):
    monkeypatch.setattr("ucm_adapt.vllm.transfer.layerwise.LAYERS_AHEAD", 1)
    engine = layerwise(store_pipeline="Posix")
    run_as(rank := engine.ranks[0], (2, 1, 0))
    engine.answer(PROMPT)
    with mock.patch.object(
        ShardedStore, "load", autospec=True, side_effect=ShardedStore.load
    ) as load:
        engine.answer(PROMPT)
    assert [call.args[3].start for call in load.call_args_list] == [2, 1, 0]
    assert rank.transfers.load_counts == {Outcome.OK: 12}


@pytest.fixture
def sharer(template, monkeypatch):
    """Adds a layer that reads the first layer's KV, and returns its name.

    The layer is built last, but is listed before the layer whose KV it shares.
    """
    owner, name = next(iter(template.tensors)), "model.layers.9.self_attn.attn"
    monkeypatch.setitem(template._layers, name, template._layers[owner])
    listed, register = specs.layers_by_group, WorkerSide.register

    def layers_by_group(*args):
        return [{name: group[owner]} | group for group in listed(*args)]

    monkeypatch.setattr(specs, "layers_by_group", layers_by_group)
    monkeypatch.setattr(
        WorkerSide, "register", lambda self, kv: register(self, kv | {name: kv[owner]})
    )
    return name


@each_way_of_loading
def test_a_layer_waits_though_one_that_shares_its_kv_is_listed_first(
    sharer, layerwise, settings, caplog
):
    engine = layerwise(**settings)
    run_as(engine.ranks[0], range(LAYERS))
    assert first_step(engine, PROMPT) == 5
    assert engine.jobs["r0"].request.num_preemptions == 0 and "its hook" not in caplog.text


def test_a_layer_that_shares_kv_waits_for_it_too(sharer, layerwise):
    engine = layerwise(store_pipeline="Posix")
    (rank,), job = engine.ranks, engine.add(PROMPT)
    rank.faults.inject("read", delay_ms=20)
    engine.await_lookups()
    rank.runner_connector.pre_forward(engine.scheduler.schedule())
    rank.connector.wait_for_layer_load(sharer)
    (table,) = engine.scheduler.kv_cache_manager.get_block_ids(job.request.request_id)
    assert not next(iter(rank.tensors.values()))[table[:6]].isnan().any()


def test_the_hook_of_a_kv_sharing_layer_does_not_count_for_the_owner(sharer, layerwise, caplog):
    engine = layerwise()
    rank, forward = engine.ranks[0], engine.ranks[0].model.forward
    rank.layers_without_hook.add(owner := next(iter(rank.tensors)))
    rank.model.forward = lambda *args: (forward(*args), rank.connector.wait_for_layer_load(sharer))
    assert engine.answer(PROMPT).request.num_preemptions == 1
    assert f"{owner} ran without its hook" in caplog.text


def test_a_seeded_request_risks_no_pass(layerwise):
    job = (engine := layerwise()).add(PROMPT)
    job.request.sampling_params.seed = 1
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.drain()
    assert job.computed_tokens == len(PROMPT)


@pytest.mark.parametrize("kind", ["gated delta"])
def test_a_failed_pass_reads_no_stray_bytes_as_a_state(layerwise):
    engine = layerwise()
    rank, job = engine.ranks[0], engine.add(PROMPT)
    rank.faults.inject("read", error=errno.EIO)
    engine.await_lookups()
    step = engine.scheduler.schedule()
    rank.runner_connector.pre_forward(step)
    tables = engine.scheduler.kv_cache_manager.get_block_ids(job.request.request_id)
    work = Work(job.sequence, tables, 6 * BLOCK, len(PROMPT))
    layer = next(iter(rank.tensors))
    assert not any(piece.any() for piece in rank.model.running_state(layer, work))


def test_a_whole_hit_has_nothing_to_overlap_and_waits_outside_the_batch(layerwise):
    engine = layerwise()
    assert first_step(engine, PROMPT[: 4 * BLOCK]) == 0
    assert engine.jobs["r0"].computed_tokens == 1


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("chunk", [3, 1024])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_load_spoils_no_request_of_a_batch_that_shares_its_blocks(
    start, store, patched, async_scheduling, chunk, ranks
):
    start(ranks=ranks).answer(PROMPT)
    flip_a_byte(files_of(store, PROMPT, BLOCK, shard=ranks - 1)[2])
    options = {"async_scheduling": async_scheduling, "ranks": ranks, "prefix_caching": True}
    engine = start(
        use_layerwise=True,
        chunk=chunk,
        persist_token_threshold=5 * BLOCK,
        changes={"scheduler_config.max_num_seqs": 3},
        **options,
    )
    first = engine.add(PROMPT, 4)
    engine.add(PROMPT[:-1], 4)
    engine.add(PROMPT[: 4 * BLOCK + 1], 4)  # under the threshold, so that it bypasses us
    engine.await_lookups()
    engine.drain()
    assert first.request.num_preemptions == 1
    assert engine.ranks[-1].transfers.load_counts[Outcome.DAMAGED] == 1
    assert start(ranks=ranks).answer(PROMPT).cached_tokens == 6 * BLOCK


def test_a_request_aborted_before_its_failure_is_known_leaves_nothing_cached(layerwise, store):
    flip_a_byte(files_of(store, PROMPT, BLOCK)[2])
    engine = layerwise(prefix_caching=True, async_scheduling=True)
    job = engine.add(PROMPT, 4)
    engine.await_lookups()
    engine.step()
    engine.abort(job)
    assert job.computed_tokens == 5
    assert engine.answer(PROMPT).cached_tokens == 2 * BLOCK


def test_requests_with_other_prefixes_load_in_one_pass(layerwise, start):
    other = prompt(3 * BLOCK + 5, seed=1)
    start().answer(other)
    engine = layerwise(prefix_caching=True)
    jobs = [engine.add(PROMPT), engine.add(other)]
    engine.await_lookups()
    engine.step()
    assert [job.computed_tokens for job in jobs] == [5, 5]
    engine.drain()


def test_a_pass_waits_once_and_not_again_until_a_load_is_sound(layerwise, caplog):
    engine = layerwise(timeout_ms=500, store_pipeline="Posix")
    engine.ranks[0].faults.inject("read", hang=True)
    assert engine.answer(PROMPT).request.num_preemptions == 1
    assert "loading whole blocks until storage keeps up" in caplog.text
    assert first_step(engine, PROMPT) == 0
    engine.heal()
    assert [first_step(engine, PROMPT) for _ in range(2)] == [0, 5]


def test_a_pass_stops_waiting_when_storage_is_given_up(layerwise):
    health = {"health_check_interval_s": 0.01, "health_check_timeout_s": 0.3}
    engine = layerwise(timeout_ms=600_000, store_health=health)
    engine.ranks[0].faults.inject("*", hang=True)
    assert engine.answer(PROMPT).request.num_preemptions == 1


def test_a_read_error_does_not_turn_layerwise_loads_off(layerwise):
    engine = layerwise(store_pipeline="Posix")
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.answer(PROMPT)
    engine.heal()
    assert first_step(engine, PROMPT) == 5


@pytest.mark.parametrize("layer", [0, LAYERS - 1])
def test_a_layer_that_runs_without_its_hook_is_caught(layerwise, caplog, layer):
    engine = layerwise()
    name = list(engine.ranks[0].tensors)[layer]
    engine.ranks[0].layers_without_hook.add(name)
    assert engine.answer(PROMPT).request.num_preemptions == 1
    assert f"loading whole blocks from now on: {name} ran without its hook" in caplog.text
    assert [first_step(engine, PROMPT) for _ in range(2)] == [0, 0]


def test_a_layer_of_a_kind_with_no_hook_gets_whole_blocks(layerwise, template, caplog):
    layers = dict(template.core.vllm_config.compilation_config.static_forward_context)
    name = list(template.tensors)[1]
    engine = layerwise(
        changes={"compilation_config.static_forward_context": layers | {name: object()}}
    )
    assert f"in spite of use_layerwise: the layer {name} has no hook" in caplog.text
    assert first_step(engine, PROMPT) == 0


@pytest.mark.parametrize("kind", ["gated delta"])
def test_upstreams_switch_for_hybrids_is_honoured(layerwise, caplog):
    assert first_step(layerwise(hybrid_linear_attention_layerwise=False), PROMPT) == 0
    assert "hybrid_linear_attention_layerwise is off" in caplog.text


@pytest.mark.parametrize("kind", ["gated delta"])
def test_a_state_is_loaded_in_a_pool_of_any_size_that_fits_its_request(layerwise):
    steps = [first_step(layerwise(blocks=blocks), PROMPT) for blocks in range(9, 16)]
    assert steps[0] == 0 and steps[-1] == 5


def test_without_the_patches_blocks_are_loaded_whole(start, caplog):
    start().answer(PROMPT)
    assert first_step(start(use_layerwise=True), PROMPT) == 0
    assert "in spite of use_layerwise: it needs ENABLE_UCM_PATCH=1" in caplog.text


def test_a_child_of_a_multi_connector_recovers_too(start, store, two_children):
    children = two_children["kv_connector_extra_config"]["connectors"]
    children[0] = ucm(store, use_layerwise=True)
    start().answer(PROMPT)
    flip_a_byte(files_of(store, PROMPT, BLOCK)[1])
    with patches():
        engine = start(kv_transfer=two_children, use_layerwise=True)
        assert engine.answer(PROMPT, 3).request.num_preemptions == 1


def graphs_of(model, kv_transfer, **flags):
    """Returns the CUDA graph mode that vLLM would choose on a platform that has graphs."""
    args = EngineArgs(str(model), kv_transfer_config=KVTransferConfig(**kv_transfer), **flags)
    args.enable_prefix_caching = True
    args.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    settled = []

    def note(config):  # the CPU platform goes on to turn graphs off
        settled.append(config.compilation_config.cudagraph_mode)
        update(config)

    update, platform = current_platform.check_and_update_config, type(current_platform)
    with (
        starting_here(),
        mock.patch.object(platform, "support_static_graph_mode", staticmethod(lambda: True)),
        mock.patch.object(platform, "check_and_update_config", staticmethod(note)),
    ):
        args.create_engine_config()
    return settled[0]


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("kind", "settings", "is_piecewise"),
    [
        ("dense", {"use_layerwise": False}, False),
        ("dense", {}, True),
        ("dense", {"hybrid_linear_attention_layerwise": False}, True),
        ("gated delta", {}, True),
        ("gated delta", {"hybrid_linear_attention_layerwise": False}, False),
    ],
)
def test_only_layerwise_loads_rule_out_full_cuda_graphs(
    model_of, store, kind, settings, is_piecewise
):
    graphs = graphs_of(model_of(kind), ucm(store, **{"use_layerwise": True} | settings))
    assert graphs.has_full_cudagraphs() is not is_piecewise


@pytest.mark.usefixtures("patched")
def test_a_draft_keeps_full_graphs_and_other_speculation_does_not(model, store, tmp_path):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    graphs = [
        graphs_of(model, ucm(store, use_layerwise=True), speculative_config=speculation)
        for speculation in (make_draft(tmp_path / "draft", model), ngram)
    ]
    assert [mode.has_full_cudagraphs() for mode in graphs] == [True, False]


def test_the_settings_alone_can_keep_full_graphs(store):
    asks = UCMConnector.requires_piecewise_for_cudagraph
    settings = ucm(store, use_layerwise=True)["kv_connector_extra_config"]
    mooncake = {"store_pipeline": "Mooncake|Posix", "master_server_address": "127.0.0.1:1"}
    assert not asks(settings), "nothing is patched"
    with patches():
        assert asks(settings)
        assert not asks(settings | mooncake)


def test_under_full_graphs_blocks_are_loaded_whole(layerwise, caplog):
    engine = layerwise(changes={"compilation_config.cudagraph_mode": CUDAGraphMode.FULL})
    assert "in spite of use_layerwise: full CUDA graphs" in caplog.text
    assert first_step(engine, PROMPT) == 0
