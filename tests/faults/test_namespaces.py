"""Several hosts: network namespaces that reach nothing but one another, over veth."""

import itertools
import secrets
import warnings

import pytest
from helpers import TIMEOUT, eventually
from hosts import NEW_NETWORK, isolated_host, taken_at

import podlink

PEER_TIMEOUT, BATCHES = 3.0, 30_000


def new_host(stack):
    return isolated_host(stack, NEW_NETWORK, "ip link set lo up")


def wire(one, other, number):
    """Joins two hosts, and returns the other's IP."""
    try:
        one.call("shell", f"ip link add wire{number} type veth peer wire{number} netns {other.pid}")
    except OSError as error:
        pytest.skip(f"this system has no veth: {error}")
    for end, host in enumerate([one, other], 1):
        address = f"ip address add 10.0.{number}.{end}/24 dev wire{number}"
        host.call("shell", address, f"ip link set wire{number} up")
    return f"10.0.{number}.2"


def serve(host, first):
    host.feed = host.node.serve("f", range(first, first + BATCHES))


def start_reading(host, addresses):
    warnings.simplefilter("ignore", podlink.WorkerLostWarning)
    host.peers = [host.node.link(address, TIMEOUT) for address in addresses]
    host.reader = host.node.read("f", addresses, timeout=TIMEOUT, connect_timeout=TIMEOUT)


def take(host, count):
    return list(itertools.islice(host.reader, count))


def losses(host):
    return host.reader.stats()["last_losses"]


def test_three_hosts_with_a_secret_outlast_a_partition(stack):
    trainer, *workers = (new_host(stack) for _ in range(3))
    options = {"secret": secrets.token_hex(), "peer_timeout": PEER_TIMEOUT}
    trainer.call("open", None, **options)
    addresses = []
    for number, worker in enumerate(workers):
        addresses.append(worker.call("open", f"{wire(trainer, worker, number)}:7000", **options))
        worker.call("run", serve, number * BATCHES)
        trainer.call("use_everything", addresses[-1])
    trainer.call("run", start_reading, addresses)
    got = trainer.call("run", take, 1000)
    eventually(lambda: sum(worker.call("run", taken_at) for worker in workers) == 1000)
    assert [link["fabric"] for link in trainer.call("stats")["links"]] == ["tcp", "tcp"]

    workers[0].call("shell", "ip link set wire0 down")
    (loss,) = eventually(lambda: trainer.call("run", losses))
    assert addresses[0] in loss
    trainer.call("use_everything", addresses[1])
    got += (during := trainer.call("run", take, 1000))
    assert min(during) >= BATCHES

    workers[0].call("shell", "ip link set wire0 up")
    assert sorted(got + trainer.call("run", take, None)) == list(range(2 * BATCHES))
    trainer.call("use_everything", addresses[0])


def listening_sockets(host):
    found = []
    for table in ("tcp", "tcp6"):
        with open(f"/proc/self/net/{table}") as lines:
            found += [row[1] for row in map(str.split, lines) if row[3] == "0A"]
    return found


@pytest.mark.parametrize("protection", ["secret", "tls", "insecure"])
def test_beyond_loopback_a_node_listens_only_if_protected_and_only_where_told(
    stack, request, protection
):
    client, server = new_host(stack), new_host(stack)
    address = f"{wire(client, server, 0)}:7000"
    for exposed in (address, "0.0.0.0:7000"):
        with pytest.raises(podlink.Error, match="needs a secret or TLS"):
            server.call("open", exposed)
    options = {"secret": {"secret": "shared"}, "insecure": {"insecure": True}}.get(protection)
    options = options or request.getfixturevalue("tls")["our"]
    server.call("open", address, **options)
    client.call("open", None, **options)
    client.call("use_everything", address)
    assert server.call("run", listening_sockets) == [f"0200000A:{7000:04X}"]
    assert client.call("run", listening_sockets) == []
