"""What a user keeps costs about its own size, and never the host's last descriptors or mappings."""

import contextlib
import importlib
import mmap
import os
import resource

import numpy as np
import pytest
from helpers import TIMEOUT, eventually
from hosts import Host, start_host
from processes import Process, status_of

import podlink

TOTAL = 400 << 20


def memory(host):
    return host.call("stats")["memory"]


def sample(size, n):
    return {"image": np.full(size, n % 251, np.uint8), "label": np.full(32, n)}


def samples(size):
    return (sample(size, n) for n in range(TOTAL // size))


def serve(host, size):
    host.kept = []
    host.node.serve("f", samples(size))
    host.node.expose("sample", sample)
    host.node.expose("keep", lambda image, label: host.kept.append(label))


def read(host, address, name="f"):
    return host.node.read(name, address, timeout=TIMEOUT, connect_timeout=TIMEOUT)


def from_a_feed(host, address, size):
    return [batch["label"] for batch in read(host, address)]


def from_results(host, address, size):
    peer = host.node.link(address, TIMEOUT)
    return [peer.call("sample", size, n, timeout=TIMEOUT)["label"] for n in range(TOTAL // size)]


def from_a_runner(host, address, size):
    with podlink.FirstComeFirstServedTaskRunner(samples(size)) as runner:
        return [runner.get_next().element["label"] for _ in range(TOTAL // size)]


def keep(host, gather, *arguments):
    host.kept = gather(host, *arguments)


def give_arguments(host, address, size):
    peer = host.node.link(address, TIMEOUT)
    for batch in samples(size):
        peer.call("keep", batch["image"], batch["label"], timeout=TIMEOUT)


def kept_numbers(host):
    return [np.unique(array).item() for array in host.kept]


def assert_little_is_mapped(hosts):
    eventually(
        lambda: all(memory(host)["mapped_bytes"] < TOTAL / 3 for host in hosts), "memory to go back"
    )


@pytest.mark.parametrize(
    ("gather", "size"),
    [
        (from_a_feed, 8 << 20),
        (from_a_feed, 100 << 10),
        (from_a_feed, 30 << 10),
        (from_results, 2 << 20),
        (from_a_runner, 2 << 20),
    ],
)
def test_a_kept_label_does_not_keep_its_image(pair, gather, size):
    trainer, worker = pair
    worker.call("run", serve, size)
    trainer.call("run", keep, gather, worker.address, size)
    assert_little_is_mapped(pair)
    assert trainer.call("run", kept_numbers) == list(range(TOTAL // size))


def test_a_kept_argument_does_not_keep_the_others(pair):
    trainer, worker = pair
    worker.call("run", serve, size := 2 << 20)
    trainer.call("run", give_arguments, worker.address, size)
    assert_little_is_mapped(pair)
    assert worker.call("run", kept_numbers) == list(range(TOTAL // size))


def serve_arrays(host, sizes):
    host.node.serve("arrays", (np.full(size // 4, n, np.int32) for n, size in enumerate(sizes)))


def every(host, address, stride):
    return [batch for n, batch in enumerate(read(host, address, "arrays")) if n % stride == 0]


@pytest.mark.parametrize("size", [8 << 10, 64 << 10])
def test_a_kept_batch_does_not_keep_those_that_came_with_it(stack, fabric, size):
    trainer, worker = hosts = [start_host(stack, fabric=fabric) for _ in range(2)]
    count, stride = TOTAL // size, (1 << 20) // size
    worker.call("run", serve_arrays, [size] * count)
    trainer.call("run", keep, every, worker.address, stride)
    assert_little_is_mapped(hosts)
    assert trainer.call("run", kept_numbers) == list(range(0, count, stride))


def limit_descriptors(host, limit):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def descriptors(host):
    return len(os.listdir(f"/proc/{host.pid}/fd"))


@pytest.mark.parametrize("short", ["worker", "trainer"])
def test_held_batches_leave_most_descriptors_to_the_host(stack, short):
    hosts = {role: start_host(stack) for role in ("worker", "trainer")}
    hosts[short].call("run", limit_descriptors, 128)
    hosts["worker"].call("run", serve_arrays, [64 << 10] * 2500)
    hosts["trainer"].call("run", keep, every, hosts["worker"].address, 1)
    assert hosts["trainer"].call("run", kept_numbers) == list(range(2500))
    assert descriptors(hosts[short]) < 64
    assert memory(hosts[short])["share_failures"] > 0


def read_all(host, addresses):
    return sorted(
        (len(batch), np.unique(batch).item()) for batch in read(host, addresses, "arrays")
    )


def test_many_workers_with_batches_of_varied_sizes_fit_a_low_limit(stack):
    trainer, *workers = (start_host(stack) for _ in range(7))
    sizes = [(4 + step) << shift for shift in range(14, 19) for step in range(4)] * 2
    for worker in workers:
        worker.call("run", serve_arrays, sizes)
    trainer.call("run", limit_descriptors, 96)
    got = trainer.call("run", read_all, [worker.address for worker in workers])
    assert got == sorted([(size // 4, n) for n, size in enumerate(sizes)] * len(workers))


def use_every_descriptor(host, address):
    host.peer = host.node.link(address, TIMEOUT)
    importlib.import_module("numpy.ma")  # NumPy would open it later
    limit_descriptors(host, 128)
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)


def use_most_mappings(host, address):
    host.peer = host.node.link(address, TIMEOUT)
    with open("/proc/sys/vm/max_map_count") as limit:
        count = int(limit.read()) * 9 // 10
    if count > 1 << 18:
        raise OSError("too many mappings are allowed")
    host.mappings = [mmap.mmap(-1, 1) for _ in range(count)]


def limit_memory(kind, field, host, address):
    host.peer = host.node.link(address, TIMEOUT)
    used = int(status_of("self")[field].split()[0]) << 10
    resource.setrlimit(kind, (used + (400 << 20),) * 2)


def limit_data(host, address):
    limit_memory(resource.RLIMIT_DATA, "VmData", host, address)


def limit_addresses(host, address):
    limit_memory(resource.RLIMIT_AS, "VmSize", host, address)


def open_plain_node(host):
    host.node = podlink.Node()


def serve_large_segments(host):
    host.cache = host.node.allocate_cache("large", 1, (512, 1 << 20), "uint8")
    rows = podlink.share(np.repeat(np.arange(512, dtype=np.int32), 1 << 18).reshape(512, -1))
    host.node.serve("arrays", rows[:20])
    host.node.expose("sample", sample)


def write_block(host, value):
    host.cache.tensors[0][3] = value


def pull_block(host):
    with host.node.register_cache(None, [block := np.zeros((1, 1 << 20), np.uint8)]) as cache:
        host.peer.pull("large", [3], cache, [0], TIMEOUT).wait()
    return values_in(block)


def values_in(array):
    return sorted({int(array.min()), int(array.max())})


def read_and_call(host, address):
    rows = [values_in(row) for row in read(host, address, "arrays")]
    sizes = [size << 20 for size in (4, 5, 6, 7, 8, 10, 12, 14)]
    results = [host.peer.call("sample", size, 9, timeout=TIMEOUT)["image"] for size in sizes]
    return rows, [values_in(result) for result in results]


@pytest.mark.parametrize(
    "restrict", [use_every_descriptor, use_most_mappings, limit_data, limit_addresses]
)
def test_what_cannot_be_mapped_is_copied_and_counted(stack, restrict):
    owner, user = start_host(stack), stack.enter_context(Process(Host))
    owner.call("run", serve_large_segments)
    user.call("run", open_plain_node)
    try:
        user.call("run", restrict, owner.address)
    except OSError as error:
        pytest.skip(str(error))
    assert user.call("run", read_and_call, owner.address) == ([[n] for n in range(20)], [[9]] * 8)
    for value in (1, 2):  # a copy of the cache would miss the second
        owner.call("run", write_block, value)
        assert user.call("run", pull_block) == [value]
    assert memory(user)["share_failures"] > 0
    assert memory(user)["copied_loan_bytes"] >= 20 << 20


def test_a_worker_with_little_address_space_serves_a_trainer_that_keeps_more(stack):
    trainer, worker = start_host(stack), start_host(stack)
    worker.call("run", limit_addresses, trainer.address)
    worker.call("run", serve_arrays, [4 << 20] * 150)
    trainer.call("run", keep, every, worker.address, 1)
    assert trainer.call("run", kept_ranges) == [[n] for n in range(150)]
    assert memory(worker)["share_failures"] > 0


def kept_ranges(host):
    return [values_in(array) for array in host.kept]


def read_ranges(host, address):
    return [values_in(batch) for batch in read(host, address, "arrays")]


def test_batches_of_many_sizes_pass_under_a_limit_on_data(stack, fabric):
    trainer, worker = (start_host(stack, fabric=fabric) for _ in range(2))
    sizes = [(4 + step) << shift for shift in range(19, 23) for step in range(4)] * 2
    trainer.call("run", limit_data, worker.address)
    worker.call("run", serve_arrays, sizes)
    assert trainer.call("run", read_ranges, worker.address) == [[n] for n in range(len(sizes))]
