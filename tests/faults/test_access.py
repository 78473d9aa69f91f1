"""Who may link, what a peer reaches, and what becomes of its text."""

import logging
import re
import socket
import threading

import numpy as np
import prometheus_client
import pytest
import raw_peer
from helpers import TIMEOUT, counter, eventually
from hosts import SERVICES, assert_everything_works, start_host
from prometheus_client.parser import text_string_to_metric_families

import podlink
from podlink import Code
from podlink.prometheus import Collector


def assert_kept_out(host, cause, **options):
    """Every service refuses at once: these calls would otherwise wait for TIMEOUT."""
    with podlink.Node(**options) as stranger:
        for use in [*SERVICES.values(), lambda node, address: node.remote_stats(address, TIMEOUT)]:
            with pytest.raises(podlink.Error, match=cause) as caught:
                use(stranger, host.address)
            assert caught.value.code == Code.UNAUTHENTICATED
    eventually(lambda: counter(host.call("stats"), "fabric_handshakes_refused_total"))
    assert counter(host.call("stats"), "rpc_requests_total") == 0


def test_only_those_who_know_the_secret_reach_any_service(stack, fabric):
    host = start_host(stack, fabric=fabric, secret="right")
    assert_kept_out(host, "different secrets", fabric=fabric, secret="wrong")
    assert_kept_out(host, "needs a secret", fabric=fabric)
    with podlink.Node(fabric=fabric, secret="right") as node:
        assert_everything_works(node, host.address)


def test_only_those_with_a_certificate_reach_any_service(stack, tls, fabric):
    host = start_host(stack, fabric=fabric, **tls["our"])
    assert_kept_out(host, "certificate", fabric=fabric, **tls["their"])
    assert_kept_out(host, "needs TLS", fabric=fabric)
    with podlink.Node(fabric=fabric, **tls["our"]) as node:
        assert_everything_works(node, host.address)


def add_caches(host):
    host.caches = [
        host.node.allocate_cache(name, 1, (4, 1 << 16), "uint8", read_only=True)
        for name in ("read-only", None)
    ]
    host.caches[1].tensors[0][:] = [[1], [2], [3], [4]]
    host.node.hold("one block", host.caches[1], [2])


def read_only_is_untouched(host):
    return not host.caches[0].tensors[0].any()


def test_a_peer_writes_no_read_only_cache_and_reads_only_what_is_served(stack, fabric):
    host = start_host(stack, fabric=fabric)
    host.call("run", add_caches)
    node = stack.enter_context(podlink.Node(fabric=fabric))
    peer = node.link(host.address, TIMEOUT)
    cache = node.register_cache(None, [ours := np.full((4, 1 << 16), 9, np.uint8)])
    for code, attempt in [
        (Code.PERMISSION_DENIED, lambda: peer.push(cache, [0], "read-only", [0], TIMEOUT)),
        (Code.NOT_FOUND, lambda: peer.pull("unnamed", [0], cache, [0], TIMEOUT)),
        (Code.INVALID_ARGUMENT, lambda: peer.pull_held("one block", cache, [0, 1], TIMEOUT)),
    ]:
        with pytest.raises(podlink.Error) as caught:
            attempt().wait()
        assert caught.value.code == code, caught.value
    assert host.call("run", read_only_is_untouched) and (ours == 9).all()
    peer.pull_held("one block", cache, [0], TIMEOUT).wait()
    assert ours[:, 0].tolist() == [3, 9, 9, 9]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak podlink's protocol"),
        (raw_peer.record(b"", version=2), "versions 1 and 2"),
    ],
    ids=["http", "version"],
)
def test_another_protocol_or_version_is_named_on_both_sides(stack, caplog, sent, cause):
    node = stack.enter_context(podlink.Node())
    with raw_peer.connect(node.address) as dialer:
        dialer.sendall(sent)
        assert cause.encode() in raw_peer.read_to_end(dialer)
    eventually(lambda: cause in caplog.text)

    def answer():
        with listener.accept()[0] as accepted:
            accepted.sendall(sent)
            raw_peer.read_to_end(accepted)

    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=answer, daemon=True).start()
    with pytest.raises(podlink.Error, match=cause):
        node.link(f"127.0.0.1:{listener.getsockname()[1]}", TIMEOUT)


HOSTILE = 'marker\nERROR forged line\r\x1b[2J\u2028%s %(x)s %!d {x} "} 1\\'


def test_text_from_users_and_peers_stays_text_in_errors_logs_and_metrics(stack, caplog):
    caplog.set_level(logging.DEBUG, "podlink")
    server, client = (stack.enter_context(podlink.Node(fabric="tcp")) for _ in range(2))
    peer = client.link(server.address, TIMEOUT)
    cache = server.allocate_cache(HOSTILE, 1, (1, 1), "uint8")
    server.hold(HOSTILE, cache, [0])
    server.expose(HOSTILE, print)
    server.host_pod([1]).compile_if_absent(HOSTILE, lambda: b"")
    feed = server.serve(HOSTILE, range(10**9), cache_bytes=1000)
    reader = client.read(HOSTILE, server.address, trainer=HOSTILE, connect_timeout=1.0)
    next(reader)
    with raw_peer.link(server.address, name=HOSTILE.encode() + b"\xff") as raw:
        raw.sendall(raw_peer.call(1, HOSTILE.encode()) + raw_peer.frame(HOSTILE.encode()))
        raw_peer.read_to_end(raw)
    with raw_peer.connect(server.address) as raw:
        raw.sendall(HOSTILE.encode())
        raw_peer.read_to_end(raw)

    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(server, client))
    exposition = prometheus_client.generate_latest(registry).decode()
    assert exposition.replace("\n", "").isprintable()
    samples = [s for family in text_string_to_metric_families(exposition) for s in family.samples]
    escaped = 'marker\\nERROR forged line\\r\\x1b[2J\\u2028%s %(x)s %!d {x} "} 1\\'
    assert {s.labels.pop("name") for s in samples if "name" in s.labels} == {escaped}
    assert "marker" not in repr(samples)
    for group in client.remote_stats(server.address, TIMEOUT)["metrics"].values():
        assert all(re.fullmatch("[a-z_]+", name) for name in group)

    feed.close()
    unknown, texts = HOSTILE + "?", []
    with pytest.warns(podlink.WorkerLostWarning) as warned:
        for attempt in (
            lambda: list(reader),
            lambda: peer.call(unknown),
            lambda: peer.open_cache(unknown),
            lambda: peer.claim(unknown),
            lambda: client.link(HOSTILE),
            lambda: server.hold(HOSTILE, cache, [0]),
        ):
            with pytest.raises(podlink.Error, match="marker") as caught:
                attempt()
            texts.append(str(caught.value))
    eventually(lambda: any("lost a worker" in message for message in caplog.messages))
    assert sum("marker" in message for message in caplog.messages) >= 2
    texts += [*caplog.messages, *(str(warning.message) for warning in warned)]
    assert [text for text in texts if not text.isprintable()] == []
