"""Which address the other ranks are told to dial."""

import socket
import subprocess
import sys

import pytest
from helpers import own_network

import podlink
from podlink._training import addresses


@pytest.fixture
def exchange(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")

    def make_record(machine, address, host=""):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        return addresses.make_record(address, host)

    return lambda *ranks: addresses.resolve([make_record(*rank) for rank in ranks])


def test_on_one_host_a_wildcard_becomes_loopback(exchange):
    ranks = [("a", "0.0.0.0:1"), ("a", "[::]:2"), ("a", "127.0.0.1:3"), ("a", "")]
    assert exchange(*ranks) == ["127.0.0.1:1", "[::1]:2", "127.0.0.1:3", ""]


def test_across_hosts_a_wildcard_becomes_the_route_to_the_master_or_a_name(exchange, monkeypatch):
    ranks = [("a", "0.0.0.0:1"), ("b", "0.0.0.0:2", " [2001:db8::1]"), ("c", "192.0.2.3:3")]
    assert exchange(*ranks) == ["a:1", "[2001:db8::1]:2", "192.0.2.3:3"]
    monkeypatch.setattr(addresses, "_own_ip_towards_master", lambda wildcard: "192.0.2.1")
    assert exchange(*ranks) == ["192.0.2.1:1", "[2001:db8::1]:2", "192.0.2.3:3"]


def test_across_hosts_loopback_is_refused(exchange):
    with pytest.raises(podlink.Error, match="rank 1 listens on 127.0.0.1:2"):
        exchange(("a", "0.0.0.0:1"), ("b", "127.0.0.1:2"))


def test_the_route_to_the_master_is_the_kernels():
    script = "from podlink._training.addresses import *\n"
    script += "print(*resolve([make_record('0.0.0.0:7', '')]))"
    setup = 'ip link set lo up && ip address add 192.0.2.1 dev lo && MASTER_ADDR=192.0.2.1 "$@"'
    command = [*own_network(), "sh", "-c", setup, "sh", sys.executable, "-c", script]
    assert subprocess.check_output(command) == b"192.0.2.1:7\n"
