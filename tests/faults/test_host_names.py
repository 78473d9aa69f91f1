"""A host name with several addresses, in namespaces that have only loopback."""

import warnings

import pytest
from helpers import TIMEOUT
from hosts import NEW_MOUNTS, NEW_NETWORK, isolated_host

import podlink


def read_by_name(_host, listening):
    workers = [podlink.Node(f"{ip}:7000", insecure=True) for ip in listening]
    for index, worker in enumerate(workers):
        worker.serve("f", [index] * 3)
    with podlink.Node(None) as node, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = sorted(node.read("f", "workers:7000", connect_timeout=TIMEOUT))
    return got, " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("listening", "batches", "silent"),
    [
        (["127.0.0.2", "127.0.0.3"], [0, 0, 0, 1, 1, 1], None),
        (["0.0.0.0"], [0, 0, 0], None),
        (["127.0.0.3"], [0, 0, 0], "127.0.0.2:7000"),
    ],
    ids=["two workers", "one with two addresses", "one is missing"],
)
def test_a_name_never_silently_means_one_of_its_workers(
    stack, tmp_path, listening, batches, silent
):
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.2 workers\n127.0.0.3 workers\n")
    commands = ("ip link set lo up", "mount --make-rprivate /", f"mount --bind {hosts} /etc/hosts")
    host = isolated_host(stack, NEW_NETWORK | NEW_MOUNTS, *commands)
    got, warned = host.call("run", read_by_name, listening)
    assert got == batches
    assert silent in warned if silent else not warned
