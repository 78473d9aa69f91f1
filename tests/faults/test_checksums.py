"""A flipped bit in the payload of each service."""

import pytest
from helpers import TIMEOUT, counter
from hosts import SERVICES, start_host
from relay import DOWN, UP, Relay

import podlink

# Past the small calls that come first, and inside the first large payload.
IN_THE_PAYLOAD = 300_000

every_payload = pytest.mark.parametrize(
    ("service", "direction"),
    [
        ("feed", DOWN),
        ("pull", DOWN),
        ("push", UP),
        ("step", UP),
        ("step", DOWN),
        ("pod", UP),
        ("pod", DOWN),
    ],
)


def use_with_a_flipped_bit(stack, service, direction, host_options, node_options):
    """Returns whether the right bytes arrived, and both sides' statistics."""
    host = start_host(stack, fabric="tcp", **host_options)
    relay = stack.enter_context(Relay(host.address))
    node = stack.enter_context(podlink.Node(fabric="tcp", **node_options))
    node.link(relay.address, TIMEOUT)
    relay.flip(direction, IN_THE_PAYLOAD)
    intact = SERVICES[service](node, relay.address)
    assert relay.flipped == 1
    return intact, [node.stats(), host.call("stats")]


@every_payload
def test_checksums_turn_a_flipped_bit_into_a_retry(stack, service, direction):
    intact, stats = use_with_a_flipped_bit(stack, service, direction, {"checksums": True}, {})
    assert intact
    assert sum(counter(side, "fabric_checksum_failures_total") for side in stats) == 1


@every_payload
def test_tls_turns_a_flipped_bit_into_a_retry(stack, tls, service, direction):
    intact, stats = use_with_a_flipped_bit(stack, service, direction, tls["our"], tls["our"])
    assert intact and stats[0]["link_handler"]["reconnections"] >= 1


@every_payload
def test_with_neither_the_flipped_bit_arrives(stack, service, direction):
    intact, _ = use_with_a_flipped_bit(stack, service, direction, {}, {})
    assert not intact
