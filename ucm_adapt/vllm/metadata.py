"""Wraps our messages in the metadata classes that vLLM carries between its processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ucm_adapt.vllm.messages import Plan, Report
from ucm_adapt.vllm.sparse.messages import ScheduledRequest


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """What a worker tells the scheduler at start-up, once it has its model and its KV cache."""

    rank: int
    shards: dict[int, int]  # the shard that it reads, for each group in which it has layers
    layer_without_hook: str | None  # a layer that would not wait for a layerwise load
    lookahead: int  # how many later tokens a token's KV depends on, as a draft model's does
    fields: dict[str, Any]  # this rank's part of the namespace
    markers: dict[str, str]  # files that the scheduler has to be able to see
    format_1_shards: dict[int, int] = field(default_factory=dict)  # `shards`, in format 1
    # The groups in which it has compressed layers. The scheduler may see just one of their specs.
    compressed_groups: set[int] = field(default_factory=set)
    peers: list[Handshake] = field(default_factory=list)  # those of the rest of its PCP group


@dataclass
class ChildHandshakes(KVConnectorHandshakeMetadata):
    """The handshake of each child of a `MultiConnector`, for releases that would send only one."""

    children: list[KVConnectorHandshakeMetadata | None]


@dataclass
class UCMConnectorMetadata(KVConnectorMetadata):
    """From the scheduler to every worker, in each step."""

    plan: Plan
    sparse_requests: dict[str, ScheduledRequest] = field(default_factory=dict)


@dataclass
class UCMWorkerMetadata(KVConnectorWorkerMetadata):
    """From a worker to the scheduler. vLLM joins those of all ranks with `aggregate`."""

    report: Report

    def aggregate(self, other: UCMWorkerMetadata) -> UCMWorkerMetadata:
        return UCMWorkerMetadata(self.report + other.report)
