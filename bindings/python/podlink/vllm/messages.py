"""What the scheduler and its workers tell each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from podlink.vllm.ticket import Locator, Ticket


class Span(NamedTuple):
    """Neighbouring entries of a request's block table in one group."""

    first: int
    blocks: list[int]


class Hold(NamedTuple):
    request: str
    key: str
    spans: list[Span]


class Load(NamedTuple):
    request: str
    locator: Locator
    ticket: Ticket
    spans: list[Span]


@dataclass
class Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    address: str
    # Random, so that a restarted worker is told from the one that had its address.
    incarnation: str
    layout: str


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """One step's work for every worker, in the order in which it is done."""

    holds: list[Hold] = field(default_factory=list)
    # Remote holds to keep alive, until they are loaded or declined.
    arrivals: list[Locator] = field(default_factory=list)
    declines: list[Locator] = field(default_factory=list)
    # Requests whose loads are to stop.
    aborts: list[str] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    # Requests that cannot be loaded. vLLM takes a failure only from the workers.
    refusals: list[str] = field(default_factory=list)

    def is_empty(self) -> bool:
        return not any(vars(self).values())
