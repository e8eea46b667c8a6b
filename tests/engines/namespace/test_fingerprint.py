"""The fingerprint covers weights that are missing from `state_dict`, on vLLM's own layers."""

import contextlib
import re
import shutil
import types
from unittest import mock

import pytest
import safetensors.torch
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.offloader import PrefetchOffloader, get_offloader, set_offloader

from tests.cpu_engines.models import prompt
from tests.cpu_engines.server import Server, connector
from tests.engines.support.harness import patches, ucm
from tests.engines.support.llm import running_llm
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.keys import digest
from ucm_adapt.model import loading, samples
from ucm_adapt.vllm.worker.weights import fingerprint

LAYER = "model.layers.1.mlp.down_proj"


def edited(model, directory, change):
    copy = shutil.copytree(model, directory)
    tensors = safetensors.torch.load((copy / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.fixture
def fine_tune(model_of, tmp_path):
    return edited(model_of("dense"), tmp_path / "tuned", lambda t: t[f"{LAYER}.weight"].mul_(1.5))


@pytest.fixture
def load(template, store):
    """Has vLLM's own loader build one more model in the template's process."""

    def load(directory=None, watched=True):
        changes = {"compilation_config.static_forward_context": {}}
        if directory is not None:
            changes["model_config.model"] = str(directory)
        config = template.configure(ucm(store), changes)
        with (
            patches(without=() if watched else ("watch_loading",)),
            set_current_vllm_config(config),
        ):
            return get_model(vllm_config=config)

    return load


def format_1_fingerprint(model):
    """Computes the fingerprint as the first release did, whose stored blocks must still hit."""
    fields = []
    for name, tensor in sorted(model.state_dict().items()):
        flat = tensor.flatten()
        if len(flat) > 8192:
            flat = flat[torch.arange(8192) * 2_654_435_761 % len(flat)]
        header = f"{name} {tensor.dtype} {tuple(tensor.shape)}"
        fields.append(digest(header.encode(), flat.view(torch.uint8).numpy().tobytes()))
    return digest(*fields).hex()


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("kind", ["dense", "mla", "mamba2"])
def test_a_model_with_nothing_hidden_keeps_its_fingerprint(load, template, watched):
    model = load(watched=watched)
    assert (loading.record_of(model) is not None) == watched
    assert fingerprint(model) == format_1_fingerprint(model)
    assert fingerprint(model) == fingerprint(template.worker.get_model())


def take(layer, emptied=False):
    weight = layer.weight.data
    if emptied:
        layer.weight.data = torch.empty(0)
    else:
        del layer.weight
    return weight


def into_a_wrapper(layer):
    """Hides the weight in a wrapper, as Triton's kernels do with gpt-oss's MXFP4 experts."""
    layer.weight = types.SimpleNamespace(storage=types.SimpleNamespace(data=take(layer)))


def into_the_kernel(layer):
    """Hides the weight as B12X's experts do. A scale stays, so the layer does not look empty."""
    layer.weight_scale = torch.nn.Parameter(torch.ones(1))
    layer.quant_method = types.SimpleNamespace(prepared=(take(layer, emptied=True),))


def into_a_closure(layer):
    weight = take(layer, emptied=True)
    layer.cpu_linear = lambda x: x @ weight.t()


def into_an_unsaved_buffer(layer):
    layer.register_buffer("packed", take(layer), persistent=False)


def into_partitions(layer):
    layer.weight.partitions = {0: take(layer, emptied=True)}


def into_native_memory(layer):
    layer.weight_scale, layer.workspace = torch.nn.Parameter(torch.ones(1)), torch.zeros(132)
    take(layer, emptied=True)


def onto_the_meta_device(layer):
    layer.weight = torch.nn.Parameter(take(layer).to("meta"))


READABLE = [
    into_a_wrapper,
    into_the_kernel,
    into_a_closure,
    into_an_unsaved_buffer,
    into_partitions,
]
UNREADABLE = [into_native_memory, onto_the_meta_device]


@pytest.mark.parametrize(
    ("hide", "watched"),
    [(hide, True) for hide in READABLE + UNREADABLE] + [(hide, False) for hide in READABLE],
)
def test_models_that_differ_in_a_hidden_weight_are_told_apart(load, fine_tune, hide, watched):
    models = [load(directory, watched) for directory in (None, None, fine_tune)]
    for model in models:
        hide(model.get_submodule(LAYER))
    first, again, tuned = map(fingerprint, models)
    assert first == again != tuned


def test_a_hidden_weight_that_the_load_balancer_moves_can_be_left_out(load):
    """DeepSeek V4's MegaMoE experts are in a kernel's own attributes in the older releases."""
    model = load(watched=False)
    layer = model.get_submodule(LAYER)
    into_the_kernel(layer)
    (moved,) = layer.quant_method.prepared
    whole, rest = fingerprint(model), fingerprint(model, except_at={moved.data_ptr()})
    moved.copy_(moved.flip(0))
    assert fingerprint(model) != whole
    assert fingerprint(model, except_at={moved.data_ptr()}) == rest


@pytest.mark.parametrize("hide", UNREADABLE)
def test_a_weight_that_nothing_shows_is_refused(load, hide):
    model = load(watched=False)
    hide(model.get_submodule(LAYER))
    with pytest.raises(UnsupportedError, match=rf"cannot fingerprint .*{LAYER}.*ENABLE_UCM_PATCH"):
        fingerprint(model)


def test_a_checkpoint_with_a_gap_stands_in_for_nothing(load):
    model = load()
    loading.record_of(model).add_weight(("lazy.weight", torch.eye(4).to_sparse()))
    assert fingerprint(model) == format_1_fingerprint(model)
    into_native_memory(model.get_submodule(LAYER))
    with pytest.raises(UnsupportedError, match=r"its tensor lazy\.weight could not be read"):
        fingerprint(model)


def test_planning_a_weight_update_is_left_undisturbed(load):
    class Traced(torch.Tensor):
        """Imitates vLLM's tracing tensor, which takes any operation for one of the model's."""

        def detach(self):
            raise AssertionError

    watched = loading.record_of(load())
    before = watched.checkpoint_digest()
    watched.add_weight(("other.weight", torch.empty(4, device="meta").as_subclass(Traced)))
    assert watched.checkpoint_digest() == before is not None


def test_scratch_space_beside_a_hidden_weight_does_not_count(load):
    models = [load(), load()]
    for model in models:
        into_the_kernel(layer := model.get_submodule(LAYER))
        layer.quant_method.workspace = torch.rand(64, 64)
    assert len(set(map(fingerprint, models))) == 1


def test_a_small_weight_that_leaves_a_plain_module_is_covered(load, model_of, tmp_path):
    name = "model.layers.1.input_layernorm"
    other = edited(model_of("dense"), tmp_path / "other", lambda t: t[f"{name}.weight"].mul_(2))
    models = [load(), load(), load(other)]
    for model in models:
        norm = model.get_submodule(name)
        norm.gain = take(norm).tolist()
    assert len(set(map(fingerprint, models))) == 2


@pytest.mark.parametrize("keep", [torch.clone, torch.Tensor.item])
def test_what_a_model_loads_past_its_parameters_is_covered(keep):
    class Model(torch.nn.Linear):
        def load_weights(self, weights):
            self.alpha = keep(dict(weights)["rope.alpha"])

    def loaded(alpha):
        torch.manual_seed(0)
        model = loading.watch(lambda: Model(2, 2))
        model.load_weights([("rope.alpha", torch.tensor(alpha))])
        return fingerprint(model)

    assert loaded(1.0) == loaded(1.0) != loaded(2.0)


def test_a_layer_that_torch_has_not_registered_is_covered(load, fine_tune):
    models = [load(each, watched=False) for each in (None, None, fine_tune)]
    for model in models:
        mlp = model.get_submodule(LAYER.rpartition(".")[0])
        mlp.outside = [mlp.down_proj]
        del mlp.down_proj
    assert len(set(map(fingerprint, models))) == 2


def test_scales_that_hang_on_a_parameter_are_covered(load):
    model = load()
    state = model.get_submodule(LAYER).weight.bnb_quant_state = {0: types.SimpleNamespace()}
    state[0].absmax = torch.ones(8)
    before = fingerprint(model)
    state[0].absmax *= 2
    assert fingerprint(model) != before


@pytest.mark.parametrize("watched", [True, False])
def test_a_repacked_weight_and_its_copies_leave_the_fingerprint_as_it_was(load, watched):
    model = load(watched=watched)
    layer = model.get_submodule(LAYER)
    layer.packed = torch.nn.Parameter(take(layer, emptied=True).to(torch.int8), False)
    layer.weight_global_scale = torch.nn.Parameter(torch.ones(4))
    layer.weight_scale_2 = 1 / layer.weight_global_scale
    layer.transposed, layer.workspace = layer.packed.t().contiguous(), torch.rand(64)
    assert fingerprint(model) == format_1_fingerprint(model)


@contextlib.contextmanager
def offloading():
    """vLLM's own offloader, as `--offload-group-size 1` makes it, with a CPU in a GPU's place."""
    module = "vllm.model_executor.offloader.prefetch"
    before = get_offloader()
    # It asserts that parameters are not on `torch.device("cpu")`, and copies on CUDA's streams.
    without_gpu = mock.Mock(wraps=torch, cuda=mock.MagicMock(), device=lambda name: None)
    without_gpu.cuda.is_current_stream_capturing.return_value = False
    with (
        mock.patch(f"{module}.torch", without_gpu),
        mock.patch(f"{module}.should_pin_memory", bool),
    ):
        set_offloader(offloader := PrefetchOffloader(1, 1, 1))
        try:
            yield offloader
        finally:
            set_offloader(before)


def test_offloaded_layers_are_read_where_they_are_kept(load, fine_tune):
    def offloaded(directory):
        model = load(directory, watched=False)
        with offloading() as offloader:
            offloader.wrap_modules(iter(model.model.layers))
            offloader.post_init()
            return fingerprint(model), format_1_fingerprint(model)

    (first, first_before), (tuned, tuned_before) = offloaded(None), offloaded(fine_tune)
    assert first_before == tuned_before  # the layers take turns in one buffer
    assert tuned != first == fingerprint(load())


def test_a_parameter_of_a_tower_that_is_left_out_needs_no_value(load):
    from vllm.model_executor.models.utils import StageMissingLayer

    model = load(watched=False)
    model.image_newline = torch.nn.Parameter(torch.empty(8, device="meta"))
    with pytest.raises(UnsupportedError, match="image_newline"):
        fingerprint(model)
    model.vision_tower = StageMissingLayer("vision_tower", load().get_submodule(LAYER))
    with_parameter = fingerprint(model)
    del model.image_newline
    assert with_parameter != fingerprint(model) == format_1_fingerprint(load())


def with_retired_scales(model):
    scales = torch.nn.Parameter(torch.rand(4, 2))
    scales.retired = True
    model.get_submodule(LAYER).w13_input_scale = scales
    return model


@pytest.mark.parametrize("watched", [True, False])
def test_retired_scales_that_nothing_filled_do_not_count(load, template, watched):
    config = template.core.vllm_config.model_config
    models = [with_retired_scales(load(watched=watched)) for _ in range(2)]
    assert len({fingerprint(model, config=config) for model in models}) == 1


def test_retired_scales_from_the_checkpoint_count_as_they_did(load, model_of, tmp_path):
    scale = {"model.layers.1.mlp.experts.0.up_proj.input_scale": torch.ones(1)}
    directory = edited(model_of("dense"), tmp_path / "scaled", lambda t: t.update(scale))
    config = types.SimpleNamespace(model=str(directory), revision=None)
    unwatched, watched = with_retired_scales(load(watched=False)), with_retired_scales(load())
    loading.record_of(watched).add_weight(*scale.items())
    assert fingerprint(unwatched, config=config) == format_1_fingerprint(unwatched)
    assert fingerprint(watched) == format_1_fingerprint(watched)


@pytest.mark.parametrize("owner", ["1.self_attn.o_proj", "2.mlp.experts.0.up_proj"])
def test_another_layers_scales_in_the_checkpoint_do_not_fill_retired_ones(load, owner):
    models = [with_retired_scales(load()) for _ in range(2)]
    for model in models:
        loading.record_of(model).add_weight((f"model.layers.{owner}.input_scale", torch.ones(1)))
    assert len(set(map(fingerprint, models))) == 1


def test_a_linear_layers_placeholder_scale_counts_as_it_did(load):
    model = load()
    scale = model.get_submodule(LAYER).input_scale = torch.nn.Parameter(torch.full((1,), torch.nan))
    scale.retired = True
    assert fingerprint(model) == format_1_fingerprint(model)


def test_a_parameter_that_nothing_fills_starts_as_zeros():
    def build():
        torch.full((1000,), 7.0)  # freed at once, for the next tensor of its size to find
        return torch.nn.ParameterList(torch.empty(1000) for _ in range(8))

    assert not any(parameter.any() for parameter in loading.watch(build))


def test_a_checkpoints_tensor_is_sampled_in_a_few_runs():
    """Each contiguous run costs a rank one read, from a file that it may not otherwise need."""
    places = torch.arange(4096 * 4096, dtype=torch.int32).view(4096, 4096)
    sampled = torch.frombuffer(bytearray(samples.in_runs(places)), dtype=torch.int32)
    assert (len(sampled), int((sampled.diff() != 1).sum()) + 1) == (samples.SAMPLES, 8)
    assert sampled[0] == 0 < places.numel() - sampled[-1] < 8


@pytest.mark.full
def test_a_kernel_that_takes_its_weights_away_hits_for_that_model_alone(
    model_of, fine_tune, store, patched
):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod as Method

    def pack(method, layer):
        weight = take(layer, emptied=True)
        layer.packed = lambda x, bias: torch.nn.functional.linear(x, weight, bias)

    def hits(model):
        with running_llm(model, store) as engine:
            return engine.correct_hits(prompt(70))

    with (
        mock.patch.object(Method, "process_weights_after_loading", pack),
        mock.patch.object(Method, "apply", lambda _, layer, x, bias=None: layer.packed(x, bias)),
    ):
        assert [hits(model_of("dense")), hits(fine_tune), hits(model_of("dense"))] == [0, 0, 4]


@pytest.mark.full
def test_every_parallel_size_samples_the_same_checkpoint(model_of, load, store):
    config = connector({"storage_backends": str(store)})
    flags = ("--tensor-parallel-size", 2)
    with Server(model_of("dense"), config, *flags, directory=store.parent) as server:
        sampled = re.findall(r"checkpoint (\w+): sampled", server.log)
    assert sampled == [loading.record_of(load()).checkpoint_digest()[:8].hex()] * 2
