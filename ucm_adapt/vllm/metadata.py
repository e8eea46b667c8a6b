"""Our messages, in the envelopes that vLLM carries between its processes."""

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
    rank: int
    shards: dict[int, int]  # by group, for those in which it has layers
    hookless: str | None  # a layer that would not wait for a layerwise load
    lookahead: int  # the later tokens on which its KV depends
    fields: dict[str, Any]  # this rank's part of the namespace
    marks: dict[str, str]  # files that the scheduler has to be able to see


@dataclass
class ChildHandshakes(KVConnectorHandshakeMetadata):
    """One for each child of a `MultiConnector`, where vLLM has no such envelope."""

    children: list[KVConnectorHandshakeMetadata | None]


@dataclass
class UCMConnectorMetadata(KVConnectorMetadata):
    plan: Plan
    sparse_requests: dict[str, ScheduledRequest] = field(default_factory=dict)


@dataclass
class UCMWorkerMetadata(KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: UCMWorkerMetadata) -> UCMWorkerMetadata:
        return UCMWorkerMetadata(self.report + other.report)
