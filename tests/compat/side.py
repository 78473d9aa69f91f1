"""What the tests ask of a process. It runs on both releases, so it keeps to the first one's API."""

import collections
import contextlib
import enum

import numpy as np

import podlink
from podlink import llm_datadist, pod_state
from podlink.compilation_cache import Core, FetchTarget

TIMEOUT = 60


def broken():
    raise ValueError("broken on purpose")


def text():
    return np.array(["a"], object)


def classes():
    """Values that the first release sends, and reads in their plain form."""
    level = enum.IntEnum("Level", "LOW").LOW
    tokens = collections.UserDict(input_ids=[[1, 2, 3]] * 20, mask=np.ones(2))
    return collections.OrderedDict(tokens=tokens, counts=collections.Counter(a=1), level=level)


def until_cancelled():
    podlink.current_call().wait(TIMEOUT)


class Side:
    def __init__(self):
        self.opened = contextlib.ExitStack()
        podlink.Node().close()  # This loads the library.

    def package(self):
        return podlink.__file__

    def close(self):
        self.opened.close()

    def keep(self, thing):
        return self.opened.enter_context(thing)

    def failure(self, method, *arguments):
        """The code, type and text of the error that another method raises."""
        try:
            getattr(self, method)(*arguments)
        except podlink.Error as error:
            return error.code.name, error.type, str(error)
        raise AssertionError(f"{method} succeeded")

    # Links

    def open(self, options):
        self.node = self.keep(podlink.Node(**options))
        for function in broken, text, until_cancelled:
            self.keep(self.node.expose(function.__name__, function))
        self.keep(self.node.expose("echo", lambda *arguments: arguments))
        return self.node.address

    def address(self):
        return self.node.address

    def link(self, address):
        self.peer = self.node.link(address, TIMEOUT)
        self.peer.check(TIMEOUT)
        return self.peer.fabric

    def reconnect(self):
        self.peer.reconnect()

    def unlink(self):
        self.peer.unlink(timeout=TIMEOUT)

    def links(self):
        return self.node.stats()["links"]

    def remote_address(self):
        return self.node.remote_stats(self.peer.address, TIMEOUT)["address"]

    # Feeds

    def serve(self, batches, options, fails=False):
        def source():
            yield from batches
            if fails:
                broken()

        self.feed = self.node.serve("feed", source(), **options)

    def serve_classes(self):
        self.serve([classes(), collections.UserDict(x=1)], {})

    def read(self, addresses, options):
        self.reader = self.node.read("feed", addresses, timeout=TIMEOUT, **options)

    def take(self, count=None):
        if count is None:
            return list(self.reader)
        return [next(self.reader) for _ in range(count)]

    def leave(self):
        self.reader.close()

    def feed_ends(self):
        self.feed.wait(TIMEOUT)
        return self.feed.stats()["taken"]

    # Data sets, which the first release lacks

    def serve_dataset(self, length):
        self.node.serve_dataset("feed", lambda _epoch, index: index, length=length)

    def read_dataset(self, addresses):
        with self.node.dataset("feed", addresses, timeout=TIMEOUT) as data:
            return list(data)

    # KV caches

    def make_cache(self, memory, contents):
        if memory == "allocated":
            self.cache = self.node.allocate_cache("kv", len(contents), contents[0].shape, "int32")
            for tensor, content in zip(self.cache.tensors, contents, strict=True):
                tensor[...] = content
        else:
            self.cache = self.node.register_cache("kv", list(contents.copy()))

    def make_gpu_cache(self, contents):
        """Not for the first release."""
        import driver

        self.cache = self.node.register_cache("kv", [driver.DeviceArray(x) for x in contents])

    def make_strided_cache(self, contents):
        """Not for the first release. The layers interleave, and each block lies backwards."""
        pages = contents.swapaxes(0, 1)[..., ::-1].copy()
        self.cache = self.node.register_cache("kv", list(pages[..., ::-1].swapaxes(0, 1)))

    def gpu_contents(self):
        return np.stack([tensor.read() for tensor in self.cache.tensors])

    def contents(self):
        return np.stack(self.cache.tensors)

    def close_cache(self):
        self.cache.close()

    def pull(self, remote, local, options):
        self.peer.pull("kv", remote, self.cache, local, TIMEOUT, **options).wait()

    def push(self, local, remote, options):
        self.peer.push(self.cache, local, "kv", remote, TIMEOUT, **options).wait()

    def hold(self, key, blocks):
        self.node.hold(key, self.cache, blocks, TIMEOUT)

    def hold_twice(self, key, blocks):
        """Not for the first release."""
        other = self.node.allocate_cache(None, 1, (1,), "int32")
        self.node.hold(key, {self.cache: blocks, other: [0]}, lease=TIMEOUT)

    def move_parts(self, method, parts):
        """Not for the first release."""
        parts = [podlink.Part(self.cache, remote="kv", **fields) for fields in parts]
        getattr(self.peer, method)(parts, TIMEOUT).wait()

    def start(self, method, first, options):
        """Not for the first release."""
        return getattr(self.peer, method)(first, timeout=TIMEOUT, **options).result()

    def claim(self, key):
        return self.peer.claim(key, TIMEOUT)

    def decline(self, key):
        self.peer.decline(key, TIMEOUT)

    def pull_held(self, key, local, options=()):
        self.peer.pull_held(key, self.cache, local, TIMEOUT, **dict(options)).wait()

    def event(self):
        event = self.node.next_cache_event(TIMEOUT)
        return event.kind, event.tag or event.key, event.reason

    # Calls and steps

    def call(self, name, arguments=(), timeout=TIMEOUT):
        return self.peer.call(name, *arguments, timeout=timeout)

    def serve_master(self):
        functions = {"add": np.add, "halves": lambda x: np.split(x, 2)}
        self.node.serve_master(self.keep(podlink.Master(functions)))

    def master(self, method, *arguments):
        with self.node.connect_master(self.peer.address, TIMEOUT) as client:
            result = getattr(client, method)(*arguments, timeout=TIMEOUT)
        return plain(result)

    def run_in_parts(self, session, parts):
        feeds = [name for given, _ in parts for name in given]
        fetches = [name for _, wanted in parts for name in wanted]
        with self.node.connect_master(self.peer.address, TIMEOUT) as client:
            run = client.partial_run_setup(session, feeds, fetches)
            return [dict(client.run_step(session, *part, partial_run=run)) for part in parts]

    # Pods

    def host_pod(self, devices):
        self.pod = self.node.host_pod(devices)

    def join_pod(self):
        self.pod = self.node.join_pod(self.peer.address, TIMEOUT)
        return self.pod.devices_per_host

    def compile(self, key, program):
        """The key's program. If this side has to build it, it gives `program` or fails."""
        return self.pod.compile_if_absent(key, lambda: program or broken(), TIMEOUT)

    def serve_programs(self, main, sharding):
        cache = self.keep(podlink.CompilationCache(1 << 30))
        cache.compile_if_key_absent("key", lambda: [Core(main, sharding=sharding)])
        pod_state.configure("127.0.0.1:0")
        return self.keep(pod_state.CacheService(cache)).start()

    def look_up(self, address, key):
        with pod_state.RpcLookup(address, 1 << 30) as client:
            found = [client.lookup(key, 0, target, TIMEOUT) for target in FetchTarget]
            return [program and bytes(program.data) for program in found]

    # LLM-DataDist

    def start_datadist(self, role, cluster_id, options, contents, keys):
        self.datadist = llm_datadist.LLMDataDist(role, cluster_id)
        self.datadist.init({"ge.exec.deviceId": "0", **options})
        self.opened.callback(self.datadist.finalize)
        shape, dtype = contents[0].shape, llm_datadist.DataType.DT_INT32
        description = llm_datadist.CacheDesc(len(contents), shape, dtype)
        self.cache = self.datadist.kv_cache_manager.allocate_cache(description, keys)
        for array, content in zip(self.cache.arrays(), contents, strict=True):
            array[...] = content

    def prompt(self, port, contents):
        options = {"llm.listenIpInfo": f"127.0.0.1:{port}"}
        keys = [llm_datadist.CacheKey(1, req_id=7)]
        self.start_datadist(llm_datadist.LLMRole.PROMPT, 1, options, contents, keys)

    def decode(self, port, zeros):
        options = {"llm.SyncKvCacheWaitTime": str(1000 * TIMEOUT)}
        self.start_datadist(llm_datadist.LLMRole.DECODER, 2, options, zeros, [])
        cluster = llm_datadist.LLMClusterInfo()
        cluster.remote_cluster_id = 1
        cluster.append_local_ip_info("127.0.0.1", 0)
        cluster.append_remote_ip_info("127.0.0.1", port)
        self.datadist.link_clusters([cluster], 1000 * TIMEOUT)
        self.datadist.kv_cache_manager.pull_cache(llm_datadist.CacheKey(1, req_id=7), self.cache)
        return np.stack(self.cache.arrays())


def plain(result):
    """A master's result in built-in types, which mean the same in both releases."""
    if isinstance(result, podlink.Devices):
        return [device.type for device in result.local]
    if isinstance(result, dict | list):
        return dict(result) if isinstance(result, dict) else list(result)
    return result
