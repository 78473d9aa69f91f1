"""A process of the first release and one of this checkout work together, in each role."""

import contextlib
import os

import numpy as np
import pytest
from helpers import ROOT, free_port, run

# The time limit leaves out the fixtures, one of which builds the release.
pytestmark = pytest.mark.timeout(300, func_only=True)

RANDOM = np.random.default_rng(0)
# Large enough for several parts of a frame, and for several windows of a transfer.
LARGE = RANDOM.integers(0, 256, 9 << 20, np.uint8)
BATCHES = [
    *({"x": np.full((4, 8), i, np.float32), "step": i, "name": f"batch {i}"} for i in range(40)),
    {"tokens": [list(range(n)) for n in range(30)], "words": ["a", "bc", ""] * 20},
    (list(range(100)), [0.5] * 100, [b"x", b"yz"] * 20, None, True),
    {"image": LARGE, "mask": LARGE[: 128 << 10]},
    np.zeros((0, 3), np.int16),
]
memories = pytest.mark.parametrize("memory", ["allocated", "registered"])


def comparable(value):
    """A value in a form that == compares in full, with every type and shape."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hash(value.tobytes())
    if isinstance(value, bytes):
        return len(value), hash(value)
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    return type(value), value


def assert_same(got, expected):
    assert comparable(got) == comparable(expected)


@pytest.mark.parametrize("options", [{}, {"secret": "shared"}, {"checksums": True}], ids=str)
def test_a_link_is_made_restored_and_ended(sides, fabric, options):
    server, client = sides
    address = server.open({"fabric": fabric, **options})
    client.open({"fabric": fabric, **options})
    assert client.link(address) == fabric
    assert client.remote_address() == address
    client.reconnect()
    assert_same(client.call("echo", [LARGE]), (LARGE,))
    assert [link["reconnections"] for link in client.links()] == [1]
    client.unlink()
    assert client.links() == []


def test_another_secret_is_refused(sides, fabric):
    server, client = sides
    address = server.open({"fabric": fabric, "secret": "ours"})
    client.open({"fabric": fabric, "secret": "theirs"})
    assert client.failure("link", address)[0] == "UNAUTHENTICATED"


def test_a_request_that_the_release_cannot_serve_says_so(old, new):
    def ask(side):
        address = side.open({})
        answers = run(os.environ.get("GO", "go"), "run", "./tests/compat/ask", address, cwd=ROOT)
        side.close()
        return address, answers.splitlines()

    assert ask(new)[1] == ["OK", "OK"]
    address, (method, feature) = ask(old)
    refusal = f'UNIMPLEMENTED peer "{address}" cannot serve {{}}: it runs an older release'
    assert method.startswith(refusal.format('"feed.ping"'))
    assert feature.startswith(refusal.format("a list in columns"))


def test_a_data_set_cannot_be_read_from_the_release(old, new, fabric):
    with contextlib.closing(old), contextlib.closing(new):
        address = old.open({"fabric": fabric})
        old.serve([0, 1, 2], {})  # a feed of the same name
        ours = new.open({"fabric": fabric})
        code, _, message = new.failure("read_dataset", [address])
        assert code == "UNIMPLEMENTED"
        assert address in message
        assert "it runs an older release" in message

        new.serve_dataset(3)
        assert new.read_dataset([address, ours]) == [0, 1, 2]
        new.read([address], {})
        assert new.take() == [0, 1, 2]


@pytest.mark.parametrize(
    ("serving", "reading"),
    [({}, {}), ({"cache_bytes": 1 << 30}, {"trainer": "a"}), ({"consumers": 1}, {"consumer": 0})],
    ids=["first come", "cross-trainer", "coordinated"],
)
def test_a_feed_arrives_whole(linked, serving, reading):
    worker, trainer = linked
    worker.serve(BATCHES, serving)
    trainer.read([worker.address()], reading)
    assert_same(trainer.take(), BATCHES)
    assert worker.feed_ends() == len(BATCHES)


def test_consumers_of_both_releases_keep_in_step(linked):
    worker, trainer = linked
    worker.serve(BATCHES, {"consumers": 2})
    for consumer, side in enumerate(linked):
        side.read([worker.address()], {"consumer": consumer})
    taken = [batch for _ in BATCHES[::2] for side in linked for batch in side.take(1)]
    assert_same(taken, BATCHES)
    assert worker.take() == trainer.take() == []


@pytest.mark.parametrize("leaves", [True, False], ids=["given back", "recalled"])
def test_batches_that_one_reader_does_not_take_go_to_another(linked, leaves):
    worker, trainer = linked
    worker.serve(range(500), {})
    trainer.read([worker.address()], {})
    taken = trainer.take(3)
    if leaves:
        trainer.leave()
    worker.read([worker.address()], {})
    assert sorted(taken + worker.take()) == list(range(500))


def test_strings_are_kept_from_the_release(linked, old, new):
    text = np.array(["a", "bc"], np.dtypes.StringDType())
    new.serve([text], {})
    old.read([new.address()], {})
    code, _, message = old.failure("take")
    assert code == "UNIMPLEMENTED" and "a string tensor: it runs an older release" in message
    new.read([new.address()], {})
    assert [batch.tolist() for batch in new.take()] == [["a", "bc"]]
    if new is linked[1]:
        assert new.failure("call", "echo", [text])[0] == "UNIMPLEMENTED"
    else:
        assert old.failure("call", "text")[0] == "UNIMPLEMENTED"
    assert linked[1].call("echo", [1]) == (1,)


def test_the_release_reads_mappings_and_enums_in_their_plain_form(linked, old, new):
    new.serve_classes()
    old.read([new.address()], {})
    tokens = {"input_ids": [[1, 2, 3]] * 20, "mask": np.ones(2)}
    assert_same(old.take(), [{"tokens": tokens, "counts": {"a": 1}, "level": 1}, {"x": 1}])


def test_a_sources_error_follows_its_batches(linked):
    worker, trainer = linked
    worker.serve([1, 2], {}, True)
    trainer.read([worker.address()], {})
    assert trainer.take(2) == [1, 2]
    _, kind, text = trainer.failure("take")
    assert kind == "ValueError" and "broken on purpose" in text


def make_caches(linked, memory):
    """Gives each side 4 tensors of 96 blocks of 32 KiB, and returns what they hold."""
    contents = RANDOM.integers(0, 1 << 31, (2, 4, 96, 8192), np.int32)
    for side, content in zip(linked, contents, strict=True):
        side.make_cache(memory, content)
    return contents


@memories
def test_pulls_and_pushes(linked, memory):
    server, client = linked
    far, near = make_caches(linked, memory)
    remote, local = RANDOM.permutation(96)[:80].tolist(), list(range(8, 88))

    client.pull(remote, local, {"tag": "pull"})
    near[:, local] = far[:, remote]
    assert_same(client.contents(), near)
    assert server.event()[:2] == ("read", "pull")

    client.push(remote, local, {"layers": range(1, 3), "tag": "push"})
    far[1:3, local] = near[1:3, remote]
    assert_same(server.contents(), far)
    assert server.event()[:2] == ("written", "push")

    server.close_cache()
    assert client.failure("pull", [0], [0], {})[0] == "FAILED_PRECONDITION"
    assert_same(client.contents(), near)


@memories
def test_holds(linked, memory):
    server, client = linked
    far, near = make_caches(linked, memory)
    server.hold("wanted", [7, 3, 90])
    assert client.claim("wanted") == 3
    client.pull_held("wanted", [0, 1, 5])
    near[:, [0, 1, 5]] = far[:, [7, 3, 90]]
    assert_same(client.contents(), near)
    assert server.event() == ("released", "wanted", "pulled")

    server.hold("unwanted", [1])
    client.decline("unwanted")
    assert server.event() == ("released", "unwanted", "declined")
    assert client.failure("claim", "unwanted")[0] == "ABORTED"


def test_the_release_reads_and_writes_a_cache_on_a_gpu(linked, old, new):
    server, client = linked
    held = dict(zip(linked, RANDOM.integers(0, 1 << 31, (2, 4, 16, 8192), np.int32), strict=True))
    old.make_cache("registered", held[old])
    new.make_gpu_cache(held[new])
    client.pull([5, 9], [0, 1], {})
    client.push([7], [2], {})
    held[client][:, [0, 1]] = held[server][:, [5, 9]]
    held[server][:, 2] = held[client][:, 7]
    assert_same(old.contents(), held[old])
    assert_same(new.gpu_contents(), held[new])


def test_calls(linked):
    _, client = linked
    assert client.failure("call", "broken")[1] == "ValueError"
    assert client.failure("call", "missing")[0] == "NOT_FOUND"
    assert client.failure("call", "until_cancelled", (), 0.05)[0] == "DEADLINE_EXCEEDED"
    assert_same(client.call("echo", BATCHES), tuple(BATCHES))


def test_every_method_of_a_master(linked):
    server, client = linked
    server.serve_master()
    x = np.arange(1 << 20)
    low, high = np.split(x, 2)
    session = client.master("create_session", "input x\nlow, high = halves(x)")
    assert client.master("extend_session", session, "input b\ny = add(high, b)", 0) == 1
    assert_same(client.master("run_step", session, {"x": x, "b": 1}, ["y"]), {"y": high + 1})

    parts = [({"x": x}, ["low"]), ({"b": low}, ["y"])]
    assert_same(client.run_in_parts(session, parts), [{"low": low}, {"y": low + high}])

    handle = client.master("make_callable", session, ["x"], ["high", "low"])
    assert_same(client.master("run_callable", session, handle, [x]), [high, low])
    client.master("release_callable", session, handle)
    assert client.failure("master", "run_callable", session, handle, [x])[0] == "INVALID_ARGUMENT"

    assert client.master("list_devices", session) == ["CPU"]
    client.master("close_session", session)
    assert client.failure("master", "run_step", session, {"x": 1}, ["x"])[0] == "ABORTED"
    session = client.master("create_session", "input x")
    client.master("reset")
    assert client.failure("master", "run_step", session, {"x": 1}, ["x"])[0] == "ABORTED"


def test_a_pod_compiles_each_program_once(linked):
    host, member = linked
    host.host_pod([8, 4])
    assert member.join_pod() == [8, 4]
    for first, second in (host, member), (member, host):
        for program in b"small", LARGE.tobytes():
            key = f"{len(program)} bytes from {first is host}"
            assert_same(first.compile(key, program), program)
            assert_same(second.compile(key, b"never built"), program)
        assert first.failure("compile", f"broken by {first is host}", None)[1] == "ValueError"


def test_programs_are_looked_up(sides):
    server, client = sides
    address = server.serve_programs(b"main", b"sharding")
    assert client.look_up(address, "key:0") == [b"main", b"sharding", None]
    assert client.failure("look_up", address, "other:0")[0] == "NOT_FOUND"


def test_llm_datadist_pulls_a_cache(sides):
    prompt, decoder = sides
    contents = RANDOM.integers(0, 1 << 31, (2, 1, 1 << 20), np.int32)
    prompt.prompt(port := free_port(), contents)
    assert_same(decoder.decode(port, np.zeros_like(contents)), contents)
