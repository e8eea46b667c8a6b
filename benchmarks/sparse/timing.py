"""Times a decode step's selection and attention beside dense attention, on random tensors.

    python -m benchmarks.sparse.timing [--device cuda] [--requests N] ...

It needs this package and torch. The shape is SmolLM2-135M's on a CPU, and Llama-3-8B's on a GPU.
"""

from __future__ import annotations

import argparse
import collections
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.results import Row, at_most
from ucm_adapt import tables
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import Budget, SparseConfig
from ucm_adapt.sparse.selector import Narrowed, Selector

BLOCK = 16
METHODS = ("ESA", "GSAOnDevice", "KVStarMultiStep")
DENSE = ("Dense", 1.0)


class Shape(NamedTuple):
    """The sizes of the batch and of the model's attention."""

    requests: int
    layers: int
    heads: int
    kv_heads: int
    channels: int
    tokens: int = 8000
    # The steps span whole blocks, because a method selects again whenever a block is completed.
    steps: int = 3 * BLOCK


SHAPES = {"cpu": Shape(1, 30, 9, 3, 64), "cuda": Shape(32, 32, 32, 8, 128)}


class Times(NamedTuple):
    """The mean seconds of one decode step, over all layers."""

    selection: float
    # Attention that first gathers the selected blocks into a contiguous buffer.
    gathering: float
    # Attention over as many tokens that are already contiguous: the best case of a paged kernel.
    in_place: float
    # The selection of a request's first step, which also summarises the whole prompt.
    first_selection: float


class _DecodeStep:
    """Random KV caches and queries, on which decode steps are timed."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape, self._device = shape, device
        like = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else None}
        blocks = -(-(shape.tokens + shape.steps + shape.requests) // BLOCK)
        size = shape.requests * blocks, BLOCK, shape.kv_heads, 2 * shape.channels
        self.caches = [torch.randn(size, **like) for _ in range(shape.layers)]
        self._gathered = torch.zeros(size, **like)
        self._table = torch.randperm(size[0], device=device).int().view(shape.requests, blocks)
        self._query = torch.randn(shape.requests, shape.heads, shape.channels, **like)

    def step(self, selector: Selector | None, number: int) -> tuple[float, float, float]:
        """Returns the seconds of selection, of gathering attention, and of attention in place."""
        # Requests differ in length, so that they do not all retrieve in the same step.
        lengths = [self._shape.tokens + number + i for i in range(self._shape.requests)]
        on_device = torch.tensor(lengths, dtype=torch.int32, device=self._device)
        layers = [Narrowed(self._table, on_device, max(lengths))] * len(self.caches)
        requests, (heads, width) = len(lengths), self._gathered.shape[2:]
        started = self._clock()
        if selector:
            selector.begin_step([method.Row(str(i), n, 1, True) for i, n in enumerate(lengths)])
            inputs = self._query, self._shape.channels**-0.5, self._table, on_device
            layers = [selector.before_layer(layer, *inputs) for layer in range(len(layers))]
            selector.finish_step()
        selected = self._clock()
        for cache, narrowed in zip(self.caches, layers, strict=True):
            block_ids = narrowed.block_table[:, : -(-narrowed.longest // BLOCK)].flatten()
            gathered = torch.index_select(cache, 0, block_ids, out=self._gathered[: len(block_ids)])
            self._attend(gathered.view(requests, -1, heads, width).transpose(1, 2), narrowed)
        gathering = self._clock()
        for cache, narrowed in zip(self.caches, layers, strict=True):
            self._attend(cache.view(requests, heads, -1, width), narrowed)
        return selected - started, gathering - selected, self._clock() - gathering

    def _attend(self, kv: Tensor, narrowed: Narrowed) -> Tensor:
        kv = kv[:, :, : narrowed.longest]
        grouped = self._query.unflatten(1, (self._shape.kv_heads, -1))
        return torch.nn.functional.scaled_dot_product_attention(grouped, *kv.chunk(2, dim=-1))

    def _clock(self) -> float:
        """Returns the time. On a CPU it is this thread's own, which other work does not inflate."""
        if self._device.type == "cpu":
            return time.thread_time()
        torch.cuda.synchronize(self._device)
        return time.perf_counter()


@torch.inference_mode()
def measure(
    shape: Shape, device: torch.device, ratios: Sequence[float]
) -> dict[tuple[str, float], Times]:
    """Returns the times of each method and ratio, dense first. They alternate at every step."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    decode = _DecodeStep(shape, device)
    keys = [cache.transpose(1, 2)[..., : shape.channels] for cache in decode.caches]
    selectors: dict[tuple[str, float], Selector | None] = {DENSE: None}
    for name in METHODS:
        for ratio in ratios:
            selector = Selector(method.load(SparseConfig(name)), Budget(ratio), keys)
            for request in range(shape.requests):
                selector.begin_request(str(request))
            selectors[name, ratio] = selector
    samples, order = collections.defaultdict(list), collections.deque(selectors)
    for number in range(shape.steps + 1):
        order.rotate()
        for each in order:
            samples[each].append(decode.step(selectors[each], number))
    return {
        each: Times(*torch.tensor(samples[each][1:]).mean(dim=0).tolist(), samples[each][0][0])
        for each in selectors
    }


def table(times: dict[tuple[str, float], Times]) -> str:
    dense = times[DENSE]
    heading = ["`sparse_ratio`", "Method", "Selection", "With gathering attention"]
    rows = [[*heading, "With attention in place", "First selection"]]
    for (name, ratio), each in times.items():
        totals = [
            f"{(each.selection + own) * 1e3:.1f} ms ({(each.selection + own) / whole:.2f})"
            for own, whole in ((each.gathering, dense.gathering), (each.in_place, dense.in_place))
        ]
        selection, first = f"{each.selection * 1e3:.1f} ms", f"{each.first_selection * 1e3:.0f} ms"
        rows.append([f"{ratio:g}", name, selection, *totals, first])
    return tables.markdown(rows)


def curves(times: dict[tuple[str, float], Times]) -> dict[str, dict[tuple[str, float], float]]:
    dense = times[DENSE].in_place
    shares = {each: (own.selection + own.in_place) / dense for each, own in times.items()}
    return {"Selection and attention, of dense attention's time": shares}


def targets(times: dict[tuple[str, float], Times], ratio: float) -> list[Row]:
    """Compares with attention in place, where selection weighs more and the target is harder."""
    dense = times[DENSE].in_place * 1e3
    own = {name: times[name, ratio].selection + times[name, ratio].in_place for name in METHODS}
    return [Row(name, "ms", own[name] * 1e3, "dense", dense, at_most(0.5)) for name in METHODS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.3])
    for name in Shape._fields:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int)
    args = parser.parse_args()
    given = {name: value for name in Shape._fields if (value := vars(args)[name]) is not None}
    shape = SHAPES[args.device]._replace(**given)
    if min(shape) < 1 or shape.heads % shape.kv_heads:
        parser.error("sizes must be positive, and --heads a multiple of --kv-heads")
    print(f"{shape} on {args.device}\n")
    print(table(measure(shape, torch.device(args.device), args.ratios)))


if __name__ == "__main__":
    main()
