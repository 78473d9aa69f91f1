"""The links of cache-manager mode, and what becomes of transfers when something ends."""

import os
import signal
import socket
import threading

import numpy as np
import pytest
from datadist import (
    AMPLE,
    OK,
    cluster,
    device_ip,
    dial,
    fails,
    host_ip,
    link,
    noise,
    open_manager,
    outcome_of_link,
    rank_table,
    register_blocks,
    start_link,
    together,
)
from datadist import plain_environment as plain_environment
from helpers import TIMEOUT, counter, eventually, free_port, run_script
from numpy.testing import assert_array_equal
from processes import Process

import podlink
from podlink.llm_datadist import BlocksCacheKey, LLMException, LLMRole, RegisterMemStatus
from podlink.llm_datadist import LLMStatusCode as Status

FAR, NEAR = 1, 2
BLOCKS = list(range(8))
UNLINKED = Status.LLM_NOT_YET_LINK


def content(cluster_id, block_bytes=64):
    return noise(cluster_id, 2, len(BLOCKS), block_bytes, dtype="uint8")


class Member:
    """A node with one cache, in this process or in a Process."""

    def __init__(self, cluster_id, port, listens=False, block_bytes=64, fabric="auto", **options):
        options = {"enable_remote_cache_accessible": True} | options
        options["listen_ip_info"] = f"{device_ip(cluster_id)}:{port}" if listens else None
        self.port, self.tensors = port, content(cluster_id, block_bytes)
        settings = {"link_ports": port, "fabric": fabric, "device_hosts": "", "insecure": 0}
        self.node = open_manager(cluster_id, podlink=settings, **options)
        self.caches, self.cache = self.node.cache_manager, register_blocks(self.node, self.tensors)

    def run(self, function, *arguments, **options):
        return function(self.node, *arguments, **options)

    def do(self, method, *arguments, **options):
        return getattr(self.node, method)(*arguments, **options)

    def pull(self, cluster_id, blocks=BLOCKS):
        self.caches.pull_blocks(BlocksCacheKey(cluster_id), self.cache, blocks, blocks)
        return self.tensors

    def push(self, cluster_id):
        self.caches.push_blocks(BlocksCacheKey(cluster_id), self.cache, BLOCKS, BLOCKS)

    def end(self, how):
        """Ends something, and then reuses the memory, as its owner may."""
        if how == "unregister":
            self.caches.unregister_cache(self.cache.cache_id)
        elif how == "unlink":
            self.node.unlink_clusters([cluster(3 - self.node.cluster_id)], force=True)
        else:
            self.node.finalize()
        self.tensors[...] = 0

    def is_untouched(self):
        return not self.tensors.any()


@pytest.fixture
def port():
    return free_port(host_ip(FAR))


@pytest.fixture
def here(stack, port):
    def start(cluster_id=NEAR, **options):
        member = Member(cluster_id, port, **options)
        stack.callback(member.node.finalize)
        return member

    return start


@pytest.fixture
def there(stack, port):
    return lambda cluster_id=FAR, **options: stack.enter_context(
        Process(Member, cluster_id, port, **options)
    )


def all_pull_from_all(meet, me, port):
    member, ids = Member(me, port), (4, 2, 1, 3)
    if me == 4:  # the one that all the others look for
        meet()
    comm_id = start_link(member.node, ids)
    if me != 4:
        assert member.node.query_register_mem_status(comm_id) == RegisterMemStatus.PREPARING
        with fails(UNLINKED):
            member.pull(me % 3 + 1)
        meet()
    assert outcome_of_link(member.node, comm_id) == RegisterMemStatus.OK
    for other in set(ids) - {me}:
        member.caches.pull_blocks(BlocksCacheKey(other), member.cache, [0], [other])
        assert_array_equal(member.tensors[:, other], content(other)[:, 0])
    meet()


def test_four_members_of_which_one_is_late(port):
    together(all_pull_from_all, 4, port)


def test_a_member_links_again_before_the_other_has_unlinked(here, there):
    near, far = here(), there()
    far.call("run", start_link)
    assert link(near.node) == 1
    near.pull(FAR, [0])
    near.node.unlink(1)
    with fails(UNLINKED):
        far.call("pull", NEAR)
    for use in near.node.unlink, near.node.query_register_mem_status:
        with fails(UNLINKED, "comm id 1"):
            use(1)

    assert start_link(near.node) == 2
    eventually(lambda: "yet to unlink" in near.node._mode.groups._groups[2][0].obstacle)
    far.call("do", "unlink", 1)
    assert far.call("run", link) == 2
    assert outcome_of_link(near.node, 2) == RegisterMemStatus.OK
    far.call("push", NEAR)
    assert_array_equal(near.tensors, content(FAR))
    with fails(Status.LLM_EXIST_LINK):
        near.node.switch_role(LLMRole.PROMPT)


FORKS_AND_NEVER_FINALIZES = """
import os, sys, warnings
from podlink.llm_datadist import LLMDataDist, LLMRole
warnings.simplefilter("ignore", DeprecationWarning)
node = LLMDataDist(LLMRole.DECODER, 2)
node.init({"llm.EnableCacheManager": "1", "podlink.link_ports": sys.argv[1]})
arguments = "link", {1: 0, 2: 1}, sys.argv[2]
comm_id, forked, ended = node.link(*arguments), os.pipe(), os.pipe()
if not os.fork():
    os.close(ended[1])
    os.write(forked[1], b"1")
    os._exit(len(os.read(ended[0], 1)))
os.read(forked[0], 1)
node.unlink(comm_id)
print(node.link(*arguments))
"""


def test_a_forked_child_keeps_no_member_and_a_script_may_exit_while_linking(port):
    table = rank_table(device_ip(FAR), device_ip(NEAR))
    assert run_script(FORKS_AND_NEVER_FINALIZES, port, table) == "2\n"


def test_a_job_links_only_to_its_own_members(here, there, caplog):
    near, far = here(link_total_time=1), there()
    far.call("run", start_link, name="theirs")
    far.call("run", start_link, table=rank_table(device_ip(FAR), device_ip(9)))
    assert outcome_of_link(near.node, start_link(near.node)) == RegisterMemStatus.FAILED
    eventually(lambda: "clusters [1] did not come within 1 s" in caplog.text)
    with fails(UNLINKED):
        near.pull(FAR)
    info = cluster(FAR, (device_ip(NEAR), device_ip(FAR), near.port))
    assert near.node.link_clusters([info], AMPLE)[0] == Status.LLM_LINK_FAILED


def test_nodes_must_agree_on_direct_access(here, there):
    near, far = here(enable_remote_cache_accessible=False), there()
    far.call("run", start_link)
    assert outcome_of_link(near.node, start_link(near.node)) == RegisterMemStatus.FAILED
    assert far.call("run", outcome_of_link, 1) == RegisterMemStatus.FAILED


def test_mistakes_in_link(here, port):
    node, table = here(FAR).node, rank_table(device_ip(1), device_ip(2))
    for status, text, arguments in [
        (Status.LLM_PARAM_INVALID, "0 characters", ("", {1: 0, 2: 1}, table)),
        (Status.LLM_PARAM_INVALID, "128 characters", ("n" * 128, {1: 0, 2: 1}, table)),
        (Status.LLM_PARAM_INVALID, "2 to 4", ("n", {1: 0}, table)),
        (Status.LLM_PARAM_INVALID, "2 to 4", ("n", {n: n for n in range(5)}, table)),
        (Status.LLM_PARAM_INVALID, "ascend", ("n", {1: 1, 2: 0}, table)),
        (Status.LLM_PARAM_INVALID, "cluster id, 1", ("n", {2: 0, 3: 1}, table)),
        (Status.LLM_LINK_FAILED, "lacks rank 2", ("n", {1: 0, 2: 2}, table)),
        (Status.LLM_LINK_FAILED, "'server_list' is missing", ("n", {1: 0, 2: 1}, "{}")),
        (Status.LLM_LINK_FAILED, "malformed", ("n", {1: 0, 2: 1}, "[")),
    ]:
        with fails(status, text):
            node.link(*arguments)
    with pytest.raises(TypeError):
        node.link("n", [1, 2], table)
    with socket.create_server((host_ip(FAR), port)):
        with fails(Status.LLM_LINK_FAILED, "in use; set PODLINK_LINK_PORTS"):
            start_link(node)
    assert [start_link(node, name=str(n)) for n in range(512)] == list(range(1, 513))
    with fails(Status.LLM_PARAM_INVALID, "limit"):
        start_link(node)


def test_the_results_of_link_clusters(here, there, port):
    near, far = here(), there(listens=True)
    good = cluster(FAR, (device_ip(NEAR), device_ip(FAR), port))
    no_local = cluster(5)
    no_local.append_remote_ip_info(device_ip(FAR), port)
    assert near.node.link_clusters([no_local, good, good], AMPLE) == (
        Status.LLM_ALREADY_LINK,
        [Status.LLM_PARAM_INVALID, OK, Status.LLM_ALREADY_LINK],
    )
    absent = cluster(6, (device_ip(NEAR), device_ip(6), port))
    assert near.node.link_clusters([absent], 50)[0] == Status.LLM_LINK_FAILED
    assert near.node.unlink_clusters([absent, cluster(FAR)]) == (
        Status.LLM_PARAM_INVALID,
        [OK, Status.LLM_PARAM_INVALID],
    )
    with fails(Status.LLM_PARAM_INVALID, "timeout"):
        near.node.link_clusters([good], 0)

    assert near.node.unlink_clusters([cluster(FAR)], force=True) == (OK, [OK])
    with fails(Status.LLM_EXIST_LINK):
        far.call("do", "switch_role", LLMRole.DECODER)
    with fails(UNLINKED):
        far.call("pull", NEAR)
    dial(near.node, FAR, port)
    assert_array_equal(far.call("pull", NEAR), content(NEAR))
    assert far.call("do", "unlink_clusters", [cluster(NEAR, (0, 0, 0))], AMPLE) == (OK, [OK])
    with fails(UNLINKED):
        near.pull(FAR)
    dial(near.node, FAR, port)
    far.call("do", "finalize")
    eventually(lambda: near.node.stats()[0]["links"][0]["state"] == "lost")
    near.caches._transfers._seconds = 10 * TIMEOUT
    with fails(UNLINKED, "the peer is gone"):
        near.pull(FAR)
    assert near.node.unlink_clusters([good], AMPLE) == (OK, [OK])


def test_link_clusters_waits_for_a_node_that_does_not_answer_yet(here, there, port, background):
    near = here()
    with podlink.Node(f"{host_ip(FAR)}:{port}") as starting:
        linked = background(dial, near.node, FAR, port)
        eventually(lambda: linked.done() or counter(starting.stats(), "rpc_requests_total") > 1)
        assert not linked.done()
    there(listens=True)
    linked.result(TIMEOUT)
    assert_array_equal(near.pull(FAR), content(FAR))


def test_local_comm_res_stands_for_the_local_address(here, port):
    member, info = here(listens=True, local_comm_res='{"version": "1.2"}'), cluster(NEAR)
    info.append_remote_ip_info(device_ip(NEAR), port)
    assert member.node.link_clusters([info], AMPLE) == (OK, [OK])


def test_the_hixl_backend_keeps_its_address(here, port):
    node = here(listens=True, transfer_backend="hixl").node
    dial(node, NEAR, port)
    node.switch_role(LLMRole.PROMPT)
    with fails(Status.LLM_FEATURE_NOT_ENABLED, "another address"):
        node.switch_role(LLMRole.PROMPT, {"llm.listenIpInfo": f"{device_ip(3)}:{port}"})
    assert node.stats()[1]["address"] == f"{host_ip(NEAR)}:{port}"


def test_a_cluster_id_names_one_live_node(here, there, port):
    far, first, second = here(FAR, listens=True), there(NEAR), there(NEAR)
    info = first.call("run", dial, FAR, port)
    assert second.call("do", "link_clusters", [info], AMPLE)[0] == Status.LLM_LINK_FAILED
    first.kill()
    second.call("run", dial, FAR, port)
    far.push(NEAR)
    assert_array_equal(second.call("pull", FAR, [0]), content(FAR))


def test_a_restarted_peer_must_be_linked_again(here, there, port):
    near, far = here(), there(listens=True)
    info = dial(near.node, FAR, port)
    near.pull(FAR, [0])
    far.kill()
    there(listens=True)
    with fails(UNLINKED):
        near.pull(FAR)
    assert near.node.unlink_clusters([info], AMPLE) == (OK, [OK])
    dial(near.node, FAR, port)
    assert_array_equal(near.pull(FAR), content(FAR))


def test_both_ends_go_on_after_a_broken_connection(here, there, port):
    near, far = here(fabric="tcp"), there(listens=True)
    dial(near.node, FAR, port)
    near.caches._transfers._links.to(FAR).peer.reconnect()
    far.call("pull", NEAR, [0])
    assert_array_equal(
        near.pull(FAR)[:, :2], np.stack([content(NEAR)[:, 0], content(FAR)[:, 1]], 1)
    )


def until_it_fails(move):
    try:
        while True:
            move()
    except LLMException as error:
        return error.status_code


@pytest.mark.parametrize("how", ["unregister", "unlink", "finalize", "kill"])
def test_the_peer_ends_during_pulls(here, there, port, background, fabric, how):
    options = {"block_bytes": 1 << 19, "fabric": fabric}
    near, far = here(**options), there(listens=True, **options)
    dial(near.node, FAR, port)
    want, pulled = content(FAR, 1 << 19), threading.Event()

    def pull():
        near.tensors[...] = 0
        assert np.array_equal(near.pull(FAR), want)
        pulled.set()

    ended = background(until_it_fails, pull)
    assert pulled.wait(TIMEOUT)
    far.kill() if how == "kill" else far.call("end", how)
    if how == "kill":
        there(listens=True, **options)  # the link sees this sooner than that the peer is lost
    gone = Status.LLM_KV_CACHE_NOT_EXIST
    assert ended.result(TIMEOUT) in {"unregister": [gone], "finalize": [gone, UNLINKED]}.get(
        how, [UNLINKED]
    )


@pytest.mark.parametrize("how", ["unregister", "unlink", "finalize"])
def test_no_push_writes_after_the_owner_has_ended_it(here, there, port, background, fabric, how):
    options = {"block_bytes": 1 << 19, "fabric": fabric}
    near, far = here(**options), there(listens=True, **options)
    dial(near.node, FAR, port)
    pushed = threading.Event()
    ended = background(until_it_fails, lambda: (near.push(FAR), pushed.set()))
    assert pushed.wait(TIMEOUT)
    far.call("end", how)
    assert ended.result(TIMEOUT) in (UNLINKED, Status.LLM_KV_CACHE_NOT_EXIST)
    assert far.call("is_untouched")


@pytest.mark.parametrize(
    ("how", "status"),
    [
        ("unregister", Status.LLM_KV_CACHE_NOT_EXIST),
        ("unlink", UNLINKED),
        ("finalize", Status.LLM_ENGINE_FINALIZED),
    ],
)
def test_ending_a_pull_from_a_frozen_peer(here, there, port, background, how, status):
    near, far = here(fabric="tcp"), there(listens=True)
    dial(near.node, FAR, port)
    near.pull(FAR, [0])
    far.freeze()
    ended = background(until_it_fails, lambda: near.pull(FAR))
    eventually(lambda: near.node.stats()[0]["caches"]["transfers"])
    near.end(how)
    assert ended.result(TIMEOUT) == status
    far.thaw()
    far.call("do", "finalize")
    assert near.is_untouched()


def test_a_pull_from_a_frozen_peer_times_out_and_is_interruptible(here, there, port):
    near, far = here(fabric="tcp"), there(listens=True)
    info = dial(near.node, FAR, port)
    want = near.pull(FAR, [0]).copy()
    far.freeze()

    def interrupt():
        eventually(lambda: near.node.stats()[0]["caches"]["transfers"])
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        near.pull(FAR, [1])
    near.caches._transfers._seconds = 0.05
    for key in BlocksCacheKey(FAR), BlocksCacheKey(FAR, 1):  # one known, one to be looked up
        with fails(Status.LLM_TIMEOUT):
            near.caches.pull_blocks(key, near.cache, [2], [2])
    far.thaw()
    near.caches._transfers._seconds = TIMEOUT
    want[:, 3] = content(FAR)[:, 3]
    assert_array_equal(near.pull(FAR, [3]), want)
    far.freeze()
    assert near.node.unlink_clusters([info], 50)[0] == Status.LLM_UNLINK_FAILED
    near.node.switch_role(LLMRole.DECODER)  # this end is gone all the same
