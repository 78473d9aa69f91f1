"""What checksums and TLS cost on tcp: large pulls, and the round trip of a small one."""

import contextlib
import shutil
import subprocess
import tempfile
import time
from functools import partial

import numpy as np
from harness import Process, Sample, Target, compare, cpu_seconds

import podlink

BLOCK_BYTES = 128 << 10
SMALL_PULLS = 500


def contents(blocks):
    return np.random.default_rng(0).integers(0, 2**63, (blocks, BLOCK_BYTES // 8))


class Server:
    def __init__(self, options, blocks):
        self.node = podlink.Node(fabric="tcp", **options)
        self.node.register_cache("large", [contents(blocks)])
        self.node.register_cache("small", [np.ones((1, 64), np.uint8)])

    def address(self):
        return self.node.address


class Client:
    def __init__(self, stack, options, expected):
        self.expected, self.blocks = expected, np.arange(len(expected))
        self.server = stack.enter_context(Process(Server, options, len(expected)))
        node = stack.enter_context(podlink.Node(None, "tcp", **options))
        self.peer = node.link(self.server.call("address"), 60)
        self.large = node.register_cache(None, [np.empty_like(expected)])
        self.small = node.register_cache(None, [np.zeros((1, 64), np.uint8)])

    def pull_large(self):
        (arrived,) = self.large.tensors
        arrived.fill(0)
        cpu, start = cpu_seconds(0, self.server.pid), time.perf_counter()
        self.peer.pull("large", self.blocks, self.large, self.blocks, 60).wait()
        seconds, cpu = time.perf_counter() - start, cpu_seconds(0, self.server.pid) - cpu
        assert np.array_equal(arrived, self.expected)
        return Sample(arrived.nbytes / seconds / 1e9, cpu, arrived.nbytes)

    def pull_small(self):
        times = []
        for _ in range(SMALL_PULLS):
            start = time.perf_counter()
            self.peer.pull("small", [0], self.small, [0], 60).wait()
            times.append(time.perf_counter() - start)
        assert self.small.tensors[0].all()
        return Sample(float(np.median(times)) * 1e6)


def self_signed(directory):
    key, certificate = f"{directory}/key.pem", f"{directory}/certificate.pem"
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-days",
        "2",
        "-subj",
        "/CN=bench",
    ]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return {"tls_cert_file": certificate, "tls_key_file": key, "tls_ca_file": certificate}


def run(settings):
    expected = contents(256 if settings.quick else 2048)
    large, small = (
        f"tcp pull of {expected.nbytes >> 20} MiB, protected",
        "tcp pull of 64 B, protected",
    )
    if not settings.wants(large) and not settings.wants(small):
        return
    with contextlib.ExitStack() as stack:
        ways, notes = {"plain": {}, "checksums": {"checksums": True}}, []
        if shutil.which("openssl"):
            ways["TLS"] = self_signed(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            notes.append("TLS was left out: openssl is not installed")
        clients = {way: Client(stack, options, expected) for way, options in ways.items()}
        targets = [Target("checksums", "plain"), Target("TLS", "plain")]
        for work, unit, turn in [
            (large, "GB/s", Client.pull_large),
            (small, "µs", Client.pull_small),
        ]:
            if settings.wants(work):
                turns = {way: partial(turn, client) for way, client in clients.items()}
                yield compare(settings, work, unit, turns, targets, notes)
