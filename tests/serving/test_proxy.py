"""The proxy, in front of instances whose answers the test writes."""

import contextlib
import http.client
import http.server
import json
import queue
import sys
import threading

import psutil
import pytest
from helpers import TIMEOUT, capture, free_port
from vllm_servers import CHAT, COMPLETIONS, start_proxy

BLOCKS = {"do_remote_prefill": True, "anything": ["else"]}


class Call(http.server.BaseHTTPRequestHandler):
    """A request that has reached an instance, and waits for the test to answer it."""

    protocol_version = "HTTP/1.1"
    timeout = TIMEOUT

    def do_GET(self):
        self.answer({"from": self.server.url})

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.ended = threading.Event()
        self.server.calls.put(self)
        self.ended.wait(TIMEOUT)

    def begin(self, status=200, content_type="text/event-stream"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def write(self, piece):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def answer(self, body, status=200):
        self.begin(status, "application/json")
        self.write(json.dumps(body).encode())
        self.write(b"")
        if self.command == "POST":
            self.ended.set()

    def log_message(self, *arguments):
        pass


class Instance(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url, self.calls = f"http://127.0.0.1:{self.server_port}", queue.Queue()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def next_call(self):
        return self.calls.get(timeout=TIMEOUT)

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def instances():
    with contextlib.closing(Instance()) as prefill, contextlib.closing(Instance()) as decode:
        yield prefill, decode


@pytest.fixture(scope="module")
def shared_proxy(instances, tmp_path_factory):
    with start_proxy(tmp_path_factory.mktemp("proxy"), instances[:1], instances[1:]) as proxy:
        yield proxy.ready()


@pytest.fixture
def served(instances, shared_proxy):
    yield shared_proxy, *instances
    assert all(instance.calls.empty() for instance in instances)
    assert "Traceback" not in shared_proxy.tail()


def answer_of(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_prefill_makes_one_token_and_decode_gets_the_whole_request(served, path):
    proxy, prefill, decode = served
    prompt = {"prompt": [1, 2, 3] * 200_000, "n": 1}  # more than aiohttp takes by default
    limits = {"max_tokens": 9, "max_completion_tokens": 9, "min_tokens": 5}
    body = {**prompt, **limits, "stream": True, "stream_options": {"include_usage": True}}
    client = proxy.send(path, body, {"Authorization": "Bearer key"})

    (first := prefill.next_call()).answer({"kv_transfer_params": BLOCKS})
    (second := decode.next_call()).answer({"text": "é"})
    assert answer_of(client) == (200, {"text": "é"})
    asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    assert first.body == {**prompt, **asked}
    assert second.body == {**body, "kv_transfer_params": BLOCKS}
    for call in (first, second):
        assert (call.path, call.headers["Authorization"]) == (path, "Bearer key")


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["a", "b"]},
        {"prompt": [[1], [2]]},
        {"prompt": "a", "n": 2},
        {"prompt": "a", "use_beam_search": True},
        {"prompt": "a", "prompt_logprobs": 0},
        {"prompt": "a", "echo": True, "logprobs": 0},
    ],
    ids=json.dumps,
)
def test_what_one_transfer_cannot_serve_goes_to_decode_alone(served, body):
    proxy, _, decode = served
    client = proxy.send(COMPLETIONS, body)
    (call := decode.next_call()).answer({})
    assert (call.body, answer_of(client)) == (body, (200, {}))


def streaming(served):
    """A client that has read the first piece of a stream, its response, and decode's call."""
    proxy, prefill, decode = served
    client = proxy.send(COMPLETIONS, {"prompt": "a", "stream": True})
    prefill.next_call().answer({"kv_transfer_params": BLOCKS})
    (call := decode.next_call()).begin()
    call.write(b"data: 1\n")
    response = client.getresponse()
    assert response.getheader("Content-Type") == "text/event-stream"
    assert response.readline() == b"data: 1\n"
    return client, response, call


def test_a_stream_that_breaks_off_does_not_look_whole(served):
    client, response, call = streaming(served)
    call.ended.set()
    with contextlib.closing(client), pytest.raises(http.client.IncompleteRead):
        response.read()


@pytest.mark.parametrize("during", ["prefill", "decode", "the stream"])
def test_a_client_that_leaves_ends_its_request(served, during):
    proxy, prefill, decode = served
    if during == "the stream":
        client, _, call = streaming(served)
    else:
        client, call = proxy.send(COMPLETIONS, {"prompt": "a"}), prefill.next_call()
    if during == "decode":
        call.answer({"kv_transfer_params": BLOCKS})
        call = decode.next_call()
    client.close()
    assert call.rfile.read(1) == b""
    call.ended.set()


@pytest.mark.parametrize("failing", ["prefill", "decode"])
def test_an_error_is_passed_on(served, failing):
    proxy, prefill, decode = served
    client, call = proxy.send(CHAT, {}), prefill.next_call()
    if failing == "decode":
        call.answer({"kv_transfer_params": BLOCKS})
        call = decode.next_call()
    call.answer({"error": "too long"}, 413)
    assert answer_of(client) == (413, {"error": "too long"})


@pytest.mark.parametrize("answer", [None, [], {}])
def test_a_prefill_that_hangs_up_or_is_not_vllm_is_named(served, answer):
    proxy, prefill, _ = served
    client, call = proxy.send(CHAT, {}), prefill.next_call()
    if answer is not None:
        call.answer(answer)
    call.ended.set()
    status, body = answer_of(client)
    assert status == 502 and prefill.url in body["error"]["message"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "not JSON"),
        ("[]", "a JSON object"),
        ('{"prompt": ["a", "b"], "kv_transfer_params": {}}', "only the proxy may set"),
    ],
)
def test_a_bad_request_reaches_no_instance(served, text, complaint):
    client = http.client.HTTPConnection("127.0.0.1", served[0].port, timeout=TIMEOUT)
    client.request("POST", COMPLETIONS, text)
    status, body = answer_of(client)
    assert status == 400 and complaint in body["error"]["message"]


def test_instances_take_turns_and_one_that_is_down_is_skipped(stack, tmp_path):
    *prefills, decode = (stack.enter_context(contextlib.closing(Instance())) for _ in range(3))
    proxy = stack.enter_context(start_proxy(tmp_path, prefills, [decode])).ready()
    assert answer_of(proxy.send("/v1/models")) == (200, {"from": decode.url})

    def is_served_by(prefill):
        client = proxy.send(CHAT, {})
        prefill.next_call().answer({"kv_transfer_params": None})
        decode.next_call().answer({})
        return answer_of(client) == (200, {})

    assert all(map(is_served_by, prefills * 2))
    prefills[0].close()
    assert all(map(is_served_by, [prefills[1]] * 2))
    prefills[1].close()
    status, body = answer_of(proxy.send(CHAT, {}))
    assert status == 502 and "the prefill instance at" in body["error"]["message"]


def test_it_listens_on_loopback_alone(shared_proxy):
    sockets = psutil.Process(shared_proxy.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_bad_options_are_explained(instances):
    def complaint(url, port):
        options = ["--prefill", url, "--decode", url, "--port", str(port)]
        done = capture(sys.executable, "-m", "podlink.vllm.proxy", *options, timeout=TIMEOUT)
        assert done.returncode and "Traceback" not in done.stderr
        return done.stderr

    taken = instances[0]
    assert "is not a URL such as" in complaint(taken.url.removeprefix("http://"), free_port())
    assert "cannot listen on 127.0.0.1" in complaint(taken.url, taken.server_port)
