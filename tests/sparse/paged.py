"""A small paged KV cache with a selector, which the tests drive as an engine would."""

import torch

from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import Budget, SparseConfig
from ucm_adapt.sparse.selector import Selector

BLOCK, LAYERS, HEADS, KV_HEADS, CHANNELS = 16, 2, 4, 2, 64
MAX_REQUEST_BLOCKS = 48
SCALE = CHANNELS**-0.5


def decode(request, length):
    return method.Row(request, length, 1, True)


def prefill(request, length, queries):
    return method.Row(request, length, queries, False)


class Paged:
    """Random KV for up to six requests, each with a block table of scattered block ids."""

    def __init__(self, name, device, dtype=torch.float32, **budget):
        """`name` is a built-in method's name, or an instance of a method."""
        size = LAYERS, 6 * MAX_REQUEST_BLOCKS, BLOCK, KV_HEADS, 2 * CHANNELS
        self.cache = torch.randn(size, device=device).to(dtype).transpose(2, 3)
        self.keys = self.cache[..., :CHANNELS]
        self.budget, self.device = Budget(**budget), device
        chosen = method.load(SparseConfig(name)) if isinstance(name, str) else name
        self.selector = Selector(chosen, self.budget, list(self.keys))
        self._free = list(torch.randperm(size[1], device=device).int().split(MAX_REQUEST_BLOCKS))
        self.tables = {}

    def begin(self, *requests):
        for request in requests:
            self.tables[request] = self._free.pop()
            self.selector.begin_request(request)

    def finish(self, request):
        self._free.append(self.tables.pop(request))
        self.selector.finish_request(request)

    def inputs(self, rows, query=None):
        """Returns the arguments of `Selector.before_layer` that follow the layer's index."""
        if query is None:
            query = torch.randn(sum(row.queries for row in rows), HEADS, CHANNELS)
        table = torch.stack([self.tables[row.request] for row in rows])
        lengths = torch.tensor([row.length for row in rows], dtype=torch.int32)
        return query.to(self.device, self.cache.dtype), SCALE, table, lengths.to(self.device)

    def narrow(self, rows, inputs):
        """Runs one step, and returns what `before_layer` gave for each layer."""
        self.selector.begin_step(rows)
        narrowed = [self.selector.before_layer(layer, *inputs) for layer in range(LAYERS)]
        self.selector.finish_step()
        return narrowed

    def step(self, rows, query=None):
        """Runs one step, and returns the positions that each request attends to in each layer."""
        chosen = {row.request: [] for row in rows}
        for narrowed in self.narrow(rows, self.inputs(rows, query)):
            assert narrowed.longest == max(narrowed.lengths.tolist())
            for row, table, length in zip(rows, *narrowed[:2], strict=True):
                assert (length - row.length) % BLOCK == 0
                full_table = self.tables[row.request].tolist()
                used = table[: -(-length // BLOCK)].tolist()
                chosen[row.request].append([full_table.index(block) for block in used])
        return chosen

    def plant(self, request, position, query):
        """Sets two keys of the block at `position` to score highly for `query`, in every layer."""
        block = self.tables[request][position].item()
        wanted = query.view(KV_HEADS, -1, CHANNELS).sum(dim=1)[:, None]
        self.keys[:, block, :, 4:6] = (3 * wanted).to(self.device, self.keys.dtype)
