"""A decode step never waits for the device."""

import contextlib

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.sparse.paged import BLOCK, Paged, decode, prefill
from ucm_adapt.sparse.esa import ESA


class _NoSynchronisingOperators(TorchDispatchMode):
    """Raises on the operators that torch tags as making the host wait for a value or a shape."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if operator is torch.ops.aten.index.Tensor:  # Indexing waits only with a boolean mask.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            raise RuntimeError(f"{operator} is synchronizing")
        return operator(*args, **kwargs or {})


class _NoCopiesToTheHost(TorchFunctionMode):
    """Raises on the methods that would copy a tensor from the device to the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise RuntimeError(f"{function.__name__} is synchronizing")
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def no_synchronisation(device):
    """Raises on any call that waits for a GPU, or that would do so if the CPU were one."""
    if device.type == "cpu":
        with _NoSynchronisingOperators(), _NoCopiesToTheHost():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def decode_across_a_block(paged):
    paged.begin("a", "b", "c")
    for step in range(BLOCK + 2):
        rows = [decode("a", 500 + step), prefill("b", 9 * step + 9, 9), decode("c", 203 + step)]
        inputs = paged.inputs(rows)
        with no_synchronisation(paged.device):
            narrowed = paged.narrow(rows, inputs)
        assert narrowed[0].lengths[0] < rows[0].length


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_no_step_waits_for_the_device(name, device, dtype):
    decode_across_a_block(Paged(name, device, dtype))


@pytest.mark.parametrize(
    "peek",
    [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: x[x > 0], torch.nonzero],
    ids=["item", "tolist", "mask", "nonzero"],
)
def test_the_guard_notices_a_method_that_waits(device, peek):
    class Synchronising(ESA):
        def score(self, query, *summary):
            peek(query)
            return super().score(query, *summary)

    with pytest.raises(RuntimeError, match="synchronizing"):
        decode_across_a_block(Paged(Synchronising(), device))
