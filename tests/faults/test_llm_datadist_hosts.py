"""LLMDataDist.link with its default ports, on hosts that are network namespaces."""

import ctypes
import os

import pytest
from datadist import (
    Side,
    device_ip,
    fails,
    link,
    noise,
    open_manager,
    rank_table,
    register_blocks,
    start_link,
)
from hosts import NEW_NETWORK
from numpy.testing import assert_array_equal
from processes import Process
from test_namespaces import new_host, wire

from podlink.llm_datadist import BlocksCacheKey
from podlink.llm_datadist import LLMStatusCode as Status

HOSTS = "10.0.1.1", "10.0.1.2"


def start(side, host_pid, cluster_id, seed, environment):
    with open(f"/proc/{host_pid}/ns/net") as network:
        assert ctypes.CDLL(None).setns(network.fileno(), NEW_NETWORK) == 0
    os.environ.update(environment)
    side.node, side.tensors = open_manager(cluster_id), noise(seed, 2, 2, 4)
    side.cache = register_blocks(side.node, side.tensors)


def on_node(side, function, *arguments, **options):
    return function(side.node, *arguments, **options)


def pull(side, cluster_id):
    side.node.cache_manager.pull_blocks(BlocksCacheKey(cluster_id), side.cache, [0], [1])
    return side.tensors[:, 1]


def addresses(side):
    return [stats["address"] for stats in side.node.stats() if stats["address"]]


def member(stack, host, cluster_id, seed, **environment):
    side = stack.enter_context(Process(Side))
    side.call("run", start, host.pid, cluster_id, seed, environment)
    return side


def test_two_jobs_on_one_host_have_the_same_device_ips(stack):
    host = new_host(stack)
    first, second, decoder = (member(stack, host, *ids) for ids in [(1, 10), (1, 20), (2, 30)])
    first.call("run", on_node, start_link, name="first")
    with fails(Status.LLM_LINK_FAILED, "this host has that member already"):
        second.call("run", on_node, start_link, name="first")
    second.call("run", on_node, start_link, name="second")
    decoder.call("run", on_node, link, name="second")
    assert_array_equal(decoder.call("run", pull, 1), noise(20, 2, 2, 4)[:, 0])
    assert [side.call("run", addresses) for side in (first, second, decoder)] == [
        ["127.0.113.1:26600"],
        ["127.0.113.1:26601"],
        ["127.0.113.2:26600"],
    ]


@pytest.mark.parametrize("told_by", ["device_hosts", "server_id"])
def test_three_members_on_two_hosts(stack, told_by):
    hosts, places = [new_host(stack), new_host(stack)], {1: 0, 2: 0, 3: 1}
    wire(*hosts, 1)
    ips, servers = [device_ip(n) for n in places], [HOSTS[at] for at in places.values()]
    table, told = rank_table(*ips, server_ids=servers), {}
    if told_by == "device_hosts":
        table = rank_table(*ips)
        told["PODLINK_DEVICE_HOSTS"] = ",".join(map("=".join, zip(ips, servers, strict=True)))

    careless = member(stack, hosts[0], 1, 0, **told)
    with fails(Status.LLM_LINK_FAILED, "PODLINK_SECRET"):
        careless.call("run", on_node, start_link, places, table=table)
    assert careless.call("run", addresses) == []

    sides = [member(stack, hosts[at], n, n, PODLINK_SECRET="s", **told) for n, at in places.items()]
    for side in sides:
        side.start("run", on_node, link, places, table=table)
    for side in sides:
        side.result()
    for side, other in zip(sides, (3, 1, 2), strict=True):
        assert_array_equal(side.call("run", pull, other), noise(other, 2, 2, 4)[:, 0])
