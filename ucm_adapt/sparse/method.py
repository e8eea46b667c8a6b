"""The interface of a sparse attention method, and how a method is loaded by its name."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ucm_adapt.errors import ConfigError
from ucm_adapt.sparse.config import SparseConfig, methods


class Row(NamedTuple):
    """One request in a step's batch."""

    request: str  # The request's id.
    length: int  # The request's computed tokens once the step is over.
    queries: int  # How many tokens the step computes for the request.
    decodes: bool  # This is False in a prefill, even for a chunk of one token.


class Method(abc.ABC):
    """Summarises each block's keys, and estimates from a summary how much attention a block gets.

    No method of this class may wait for the device, so none may use `item`, `tolist`, `nonzero` or
    a boolean index.
    """

    @abc.abstractmethod
    def summarise(self, keys: Tensor) -> Sequence[Tensor]:
        """Returns the summaries of full blocks, as one or more tensors of shape [blocks, ...].

        `keys` is [blocks, KV heads, tokens, channels]. Requests share blocks, so a block's summary
        must depend on that block alone.
        """

    @abc.abstractmethod
    def score(self, query: Tensor, *summary: Tensor) -> Tensor:
        """Estimates each block's attention logit, as [requests, KV heads, group, blocks].

        `query` is [requests, KV heads, group, channels], and is already multiplied by the softmax
        scale. A group is the query heads that share a KV head. `summary` has the tensors that
        `summarise` returned, each gathered to [requests, blocks, ...].
        """

    # The remaining methods are optional hooks, for a method that keeps state of its own.

    def begin_request(self, request: str) -> None:  # noqa: B027
        """Called before a request's first step, and again when it resumes after a preemption."""

    def finish_request(self, request: str) -> None:  # noqa: B027
        """Called when a request has ended, or has lost its blocks in a preemption."""

    def begin_step(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Called before a forward pass, with the rows in the order of the batch."""

    def finish_step(self) -> None:  # noqa: B027
        """Called once the forward pass has been launched. The device may still be running it."""

    def before_layer(self, layer: int, query: Tensor) -> None:  # noqa: B027
        """Called before a full-attention layer attends. Other layers have no hooks.

        `layer` is an index among this worker's full-attention layers. `query` has the tokens of the
        whole batch. CUDA graphs can pad it, and with fp8 KV it can be quantised.
        """

    def after_layer(self, layer: int, output: Tensor) -> None:  # noqa: B027
        """Called with the layer's attention output for the whole batch."""


def load(config: SparseConfig) -> Method:
    """Imports the method that `config` names, and constructs it with the configured options."""
    entry = methods()[config.method]
    method_class = entry.load()
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise ConfigError(f"sparse method {config.method}: {entry.value} is not a Method subclass")
    try:
        inspect.signature(method_class).bind(**config.options)
        return method_class(**config.options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"sparse method {config.method}: {error}") from error
