"""What a method is: a short summary of a block's keys, and a guess from it at their attention."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse.config import SparseConfig, methods


class Row(NamedTuple):
    """One request's part in a step."""

    request: str
    length: int  # in tokens, once the step is over
    queries: int  # the tokens that the step computes
    decodes: bool  # False in a prefill, even for a chunk of one token


class Method(abc.ABC):
    """Nothing here may wait for the device: no `item`, `tolist`, `nonzero` or boolean index."""

    @abc.abstractmethod
    def summarise(self, keys: Tensor) -> Sequence[Tensor]:
        """From whole blocks, [blocks, KV heads, tokens, channels], tensors of [blocks, ...].

        Requests share blocks, so a summary has to depend on its own block alone.
        """

    @abc.abstractmethod
    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        """An estimate of each block's attention logit: [requests, KV heads, group, blocks].

        `query` is [requests, KV heads, group, channels], and already has the softmax's scale. A
        group is the query heads that share a KV head. Each summary is [requests, blocks, ...].
        """

    # The hooks, for a method with state of its own.

    def begin_request(self, request: str) -> None:  # noqa: B027
        """Before its first step, and again after a preemption."""

    def finish_request(self, request: str) -> None:  # noqa: B027
        """It has ended, or has lost its blocks."""

    def begin_step(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """The rows are in the order of the batch."""

    def finish_step(self) -> None:  # noqa: B027
        """The forward pass has been launched."""

    def before_layer(self, layer: int, query: Tensor) -> None:  # noqa: B027
        """`layer` counts this worker's full-attention layers, the only ones with hooks.

        `query` has the whole batch. CUDA graphs can pad it, and with fp8 KV it can be quantised.
        """

    def after_layer(self, layer: int, output: Tensor) -> None:  # noqa: B027
        """`output` is the layer's attention, for the whole batch."""


def load(config: SparseConfig) -> Method:
    entry = methods()[config.method]
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise ConfigError(f"sparse method {config.method}: {entry.value} is not a Method subclass")
    try:
        inspect.signature(kind).bind(**config.options)
        return kind(**config.options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"sparse method {config.method}: {error}") from error
