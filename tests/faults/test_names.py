"""Names with several addresses, and IPv6 zones, in namespaces of their own."""

import os
import socket

import pytest
from hosts import NEW_MOUNTS, NEW_NETWORK, assert_everything_works, isolated_host

import podlink
from podlink._training import addresses

# Tried in turn, so many would take longer than a dial may.
SILENT = [f"10.9.9.{number}" for number in range(10, 16)]
NAMES = "".join(f"{ip} behind-silent\n" for ip in SILENT)
NAMES += """\
10.9.9.129 behind-silent
10.9.9.130 behind-mute
10.9.9.129 behind-mute
fe80::5%near link-local
"""


@pytest.fixture
def host(stack, tmp_path):
    (tmp_path / "hosts").write_text(NAMES)
    return isolated_host(
        stack,
        NEW_NETWORK | NEW_MOUNTS,
        "mount --make-rprivate /",
        f"mount --bind {tmp_path}/hosts /etc/hosts",
        "ip link set lo up",
        "ip link add near type veth peer far",
        "ip link set near up",
        "ip link set far up",
        "ip address add 10.9.9.129/24 dev near",
        "ip address add 10.9.9.130/24 dev near",
        "ip address add fe80::5/64 dev near nodad",
        *(f"ip neighbour add {ip} lladdr 02:00:00:00:00:02 dev near" for ip in SILENT),
    )


def use_everything_at(_host, address, fabric):
    # With so long a peer time-out, the second try of a dial would come only after ten minutes.
    with (
        socket.create_server(("10.9.9.130", 7000)),
        podlink.Node(None, fabric, "key", peer_timeout=4800) as node,
    ):
        assert_everything_works(node, address)


@pytest.mark.parametrize("name", ["behind-silent", "behind-mute"])
def test_every_service_gets_past_a_names_first_address(host, name, fabric):
    host.call("open", "10.9.9.129:7000", secret="key")
    host.call("run", use_everything_at, f"{name}:7000", fabric)


def test_a_zone_is_kept_for_every_service(host, fabric):
    address = host.call("open", "[fe80::5%near]:7000", secret="key")
    assert address == "[fe80::5%near]:7000"
    host.call("run", use_everything_at, address, fabric)


def test_a_name_may_stand_for_an_address_with_a_zone(host):
    assert host.call("open", "link-local:7000", secret="key") == "[fe80::5%near]:7000"
    host.call("run", use_everything_at, "link-local:7000", "tcp")


def dial(host, address):
    host.node.link(address, 0.9)


@pytest.mark.parametrize("address", ["[fe80::5]:7000", "[fe80::5%absent]:7000"])
def test_a_missing_zone_is_named(host, address):
    with pytest.raises(podlink.Error, match="needs a zone"):
        host.call("open", address, secret="key")
    host.call("open")
    with pytest.raises(podlink.Error, match="needs a zone"):
        host.call("run", dial, address)


def exchange(_host):
    os.environ["MASTER_ADDR"] = "fe80::6%near"
    return addresses.resolve(
        [addresses.make_record(own, "") for own in ("[::]:1", "[fe80::5%near]:2")]
    )


def test_exchanged_addresses_keep_their_zones(host):
    by_route, as_given = host.call("run", exchange)
    assert by_route.endswith("%near]:1")
    assert as_given == "[fe80::5%near]:2"
