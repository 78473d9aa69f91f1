"""Real vLLM servers give the tokens of one instance when prefill and decode are apart.

An instance takes long to start, so the tests of a class share theirs. Each can play either role.
"""

import contextlib
import itertools
import json

import models
import pytest
from relay import Relay
from servers import own_port, wait_for
from vllm_servers import (
    BLOCK,
    CHAT,
    COMPLETIONS,
    GREEDY,
    MAX_TOKENS,
    Instance,
    new_prompt,
    start_proxy,
    tokens_of,
)

pytestmark = pytest.mark.timeout(1500)

RECEIVED, LOADS, RELEASED = (
    f"vllm:podlink_{name}" for name in ("received_bytes", "loads", "holds_released")
)
LEASE = 10


@contextlib.contextmanager
def growth(server, name, by, **labels):
    """A counter grows by exactly this much. Workers report with a later step, hence the wait."""
    before = server.metric(name, **labels)
    yield
    wait_for(lambda: server.metric(name, **labels) >= before + by, f"{name}{labels} to grow")
    assert server.metric(name, **labels) == before + by


@contextlib.contextmanager
def loading(prefill, decode, requests=1, cached=0):
    """Decode computes no more than each prompt's last token, and afterwards no block is in use."""
    before, lapsed = decode.prompt_tokens(), prefill.metric(RELEASED, reason="expired")
    with growth(prefill, RELEASED, requests * prefill.width):
        yield
    computed, hit, _ = (
        now - then for now, then in zip(decode.prompt_tokens(), before, strict=True)
    )
    assert computed <= requests and hit == cached
    assert prefill.metric(RELEASED, reason="expired") == lapsed
    prefill.wait_until_free()
    decode.wait_until_free()


class Pair:
    """A prefill instance and a decode instance behind the proxy."""

    def __init__(self, stack, prefill, decode):
        self.prefill, self.decode = prefill.ready(), decode.ready()  # fails at once if one has died
        self.proxy = stack.enter_context(start_proxy(prefill.log.parent, [prefill], [decode]))
        self.proxy.ready()

    def tokens(self, body, path=COMPLETIONS):
        return tokens_of(self.proxy.post(path, {**GREEDY, **body}))

    def check(self, prompt, cached=0):
        """Checks the tokens, and that decode had `cached` of the prompt's and loaded the rest."""
        expected = self.prefill.alone({"prompt": prompt})
        with loading(self.prefill, self.decode, cached=cached):
            assert self.tokens({"prompt": prompt}) == expected
        return expected

    def check_together(self, prompts, background):
        bodies = [{"prompt": prompt} for prompt in prompts]
        expected = [
            future.result() for future in [background(self.prefill.alone, b) for b in bodies]
        ]
        with loading(self.prefill, self.decode, len(prompts)):
            answers = [background(self.tokens, body) for body in bodies]
            assert [answer.result() for answer in answers] == expected


@contextlib.contextmanager
def running(folder, model, **instances):
    """Starts instances together, each with its own options, and yields them by name."""
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(Instance(model, folder / f"{name}.log", **options))
            for name, options in instances.items()
        }
        yield {name: instance.ready() for name, instance in started.items()}


def finish(decode, request):
    """Does the proxy's second step."""
    return tokens_of(decode.post(COMPLETIONS, request))


def addresses_in(request):
    return request["kv_transfer_params"]["remote_addresses"]


def through(relay, request):
    """The request, changed so that decode reaches prefill through the relay."""
    (relay.target,) = addresses_in(request)
    transfer = {**request["kv_transfer_params"], "remote_addresses": [relay.address]}
    return {**request, "kv_transfer_params": transfer}


def start_slow_load(relay, decode, request):
    """Returns the client's connection once some of the blocks have crossed, and the rest wait."""
    carried = relay.carried
    relay.throttle(200_000)
    client = decode.send(COMPLETIONS, through(relay, request))
    wait_for(lambda: relay.carried > carried + 400_000, "the load to be under way")
    return client


@contextlib.contextmanager
def failed_load(decode):
    with growth(decode, LOADS, 1, outcome="failed"):
        yield
    decode.wait_until_free()


def check_policy(decode, client, expected):
    """After a failed load, decode either refuses the request or computes the prompt itself."""
    with contextlib.closing(client):
        response = client.getresponse()
        answer = json.load(response)
    if decode.policy == "fail":
        assert response.status == 500, answer
    else:
        assert response.status == 200 and tokens_of(answer) == expected, answer


def check_cut(stack, prefill, decode):
    relay, prompt = stack.enter_context(Relay()), new_prompt(900)
    expected = prefill.alone({"prompt": prompt})
    with growth(prefill, RELEASED, 1), failed_load(decode):
        client = start_slow_load(relay, decode, prefill.prefill(prompt))
        relay.target = None
        relay.cut()
        check_policy(decode, client, expected)
    prefill.wait_until_free()

    # The address works again, and the blocks that were half written are in no prefix cache.
    relay.throttle(1, seconds=0)
    prompt += new_prompt(40)
    expected, cached = prefill.alone({"prompt": prompt}), 900 - 900 % decode.block
    with loading(prefill, decode, cached=0 if decode.policy == "fail" else cached):
        assert finish(decode, through(relay, prefill.prefill(prompt))) == expected


def check_agrees_with_transformers(instance):
    """The reference is itself right, on kernels that are ours."""
    import torch
    from transformers import AutoModelForCausalLM

    model, prompt = AutoModelForCausalLM.from_pretrained(instance.model), new_prompt(99)
    tokens = instance.alone({"prompt": prompt})
    logits = model(torch.tensor([prompt + tokens])).logits[0]
    assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


def check_every_block_matters(instance):
    """One wrong block would change the tokens."""
    prompt = new_prompt(9 * BLOCK)
    expected = instance.alone({"prompt": prompt})
    for start in range(0, len(prompt), BLOCK):
        changed = [*prompt[:start], *new_prompt(BLOCK - 1), *prompt[start + BLOCK - 1 :]]
        assert instance.alone({"prompt": changed}) != expected


@contextlib.contextmanager
def crowded(decode):
    """Keeps new requests in decode's queue, behind minutes of work."""
    body = {**GREEDY, "prompt": [1], "max_tokens": MAX_TOKENS - 1}
    with contextlib.ExitStack() as clients:
        for _ in range(128):
            clients.enter_context(contextlib.closing(decode.send(COMPLETIONS, body)))
        wait_for(lambda: decode.requests() == 128, "the queue to fill")
        yield lambda: wait_for(lambda: decode.requests() == 129, "the request to queue")


class TestTrainedModel:
    STORY = (
        "The keeper of the lighthouse wrote down each ship that passed. On Monday it was the "
        "Albatross, with timber for Bergen. On Tuesday it was the Marigold, with salt for Lisbon. "
        "On Wednesday it was the Osprey, with wool for Riga. On Thursday there was fog. "
    )

    @pytest.fixture(scope="class")
    @staticmethod
    def pair(tmp_path_factory):
        folder, options = tmp_path_factory.mktemp("trained"), {"secret": "known to both instances"}
        with running(folder, models.trained(), prefill=options, decode=options) as instances:
            with contextlib.ExitStack() as stack:
                yield Pair(stack, **instances)

    def tokenize(self, pair, text):
        return pair.prefill.post("/tokenize", {"prompt": text})["tokens"]

    def test_the_answer_comes_from_the_blocks_that_were_loaded(self, pair):
        prompt = f"{self.STORY}As was said, on Monday it was the Albatross, with timber for"
        blocks = -(-len(self.tokenize(pair, prompt)) // BLOCK)
        with growth(pair.decode, RECEIVED, blocks * BLOCK * models.TRAINED_BYTES_A_TOKEN):
            with growth(pair.prefill, RELEASED, 1, reason="pulled"):
                tokens = pair.check(prompt)
        assert pair.decode.post("/detokenize", {"tokens": tokens})["prompt"].startswith(" Bergen")

    @pytest.mark.parametrize("prompt", ["Hello", "The capital of France is"])
    def test_a_prompt_shorter_than_a_block(self, pair, prompt):
        pair.check(prompt)

    def test_prefix_hits(self, pair):
        tokens = self.tokenize(pair, f"First week. {self.STORY}Second week. {self.STORY}")
        pair.check(tokens[: BLOCK + 9])
        pair.check(tokens[: 3 * BLOCK + 5], cached=BLOCK)  # a part of the prompt
        pair.check(tokens[: 2 * BLOCK + 1], cached=2 * BLOCK)  # all but the token that is computed
        pair.check(tokens[: 2 * BLOCK], cached=BLOCK)  # all, but vLLM never counts the last block

    def test_concurrent_requests(self, pair, background):
        prompts = [f"Page {n}. {self.STORY[: 40 * n]}" for n in range(1, 7)]
        pair.check_together(prompts, background)

    @pytest.mark.parametrize("stream", [False, True])
    def test_chat(self, pair, stream):
        messages = [
            {"role": "system", "content": f"Streaming: {stream}. {self.STORY}"},
            {"role": "user", "content": "What did the Osprey carry?"},
        ]
        expected = pair.prefill.alone({"messages": messages}, CHAT)
        with loading(pair.prefill, pair.decode):
            status, text = pair.proxy.request(
                CHAT, {**GREEDY, "messages": messages, "stream": stream}
            )
        assert status == 200, text
        *pieces, last = text.removeprefix("data: ").split("\n\ndata: ")
        if stream:
            assert last.strip() == "[DONE]"
        answers = map(json.loads, pieces if stream else [last])
        assert [t for a in answers for t in a["choices"][0].get("token_ids") or []] == expected

    def test_a_client_that_leaves_a_stream_aborts_it(self, pair):
        before = pair.decode.metric("vllm:generation_tokens")
        body = {**GREEDY, "prompt": "Once upon a time", "max_tokens": 1000, "stream": True}
        with loading(pair.prefill, pair.decode):
            with contextlib.closing(pair.proxy.send(COMPLETIONS, body)) as client:
                assert client.getresponse().readline().startswith(b"data: {")
        assert pair.decode.metric("vllm:generation_tokens") < before + 1000

    def test_each_prompt_of_a_batch_gets_its_own_answer(self, pair):
        prompts = ["The capital of Italy is", "The capital of Spain is"]
        choices = pair.proxy.post(COMPLETIONS, {**GREEDY, "prompt": prompts})["choices"]
        expected = [pair.prefill.alone({"prompt": prompt}) for prompt in prompts]
        assert [choice["token_ids"] for choice in choices] == expected

    def test_a_request_that_vllm_refuses(self, pair):
        status, text = pair.proxy.request(COMPLETIONS, {"prompt": [1] * (MAX_TOKENS + 1)})
        assert status == 400 and str(MAX_TOKENS) in text
        with growth(pair.prefill, RELEASED, 1, reason="declined"):  # only decode sees these limits
            body = {"prompt": "Hello", "min_tokens": 3, "max_tokens": 2}
            assert pair.proxy.request(COMPLETIONS, body)[0] == 400
        pair.prefill.wait_until_free()


class TestDenseModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def instances(tmp_path_factory):
        folder = tmp_path_factory.mktemp("dense")
        with running(
            folder,
            models.random_model(folder),
            plain={"start": "spawn"},
            wide={"width": 2},
            coarse={"block": 2 * BLOCK, "blocks": 24, "policy": "recompute"},
            remote={"fabric": "tcp", "port": own_port(), "lease": LEASE},
        ) as instances:
            yield instances

    def test_the_model(self, instances):
        check_agrees_with_transformers(instances["plain"])
        check_every_block_matters(instances["plain"])

    @pytest.mark.parametrize(
        ("prefill", "decode"),
        [*itertools.permutations(["plain", "wide", "coarse"], 2), ("remote", "wide")],
    )
    def test_unequal_widths_and_block_sizes(self, instances, stack, background, prefill, decode):
        pair, prompt = Pair(stack, instances[prefill], instances[decode]), new_prompt(290)
        pair.check(prompt[:110])
        pair.check(prompt, cached=110 - 110 % pair.decode.block)
        pair.check(prompt[:257], cached=256)
        pair.check_together([new_prompt(n) for n in (2, 31, 32, 33, 64, 65, 200)], background)

    def test_more_requests_than_decode_has_blocks_for(self, instances, stack, background):
        pair = Pair(stack, instances["plain"], instances["coarse"])
        bodies = [{"prompt": new_prompt(250), "max_tokens": 200} for _ in range(8)]
        expected = [background(pair.prefill.alone, body) for body in bodies]
        expected = [tokens.result() for tokens in expected]
        preempted = pair.decode.metric("vllm:num_preemptions")
        with growth(pair.prefill, RELEASED, len(bodies), reason="pulled"):
            answers = [background(pair.tokens, body) for body in bodies]
            assert [answer.result() for answer in answers] == expected
        assert pair.decode.metric("vllm:num_preemptions") > preempted
        pair.prefill.wait_until_free()
        pair.decode.wait_until_free()

    def test_a_wait_longer_than_the_lease(self, instances, stack, background):
        pair, body = (
            Pair(stack, instances["remote"], instances["plain"]),
            {"prompt": new_prompt(99)},
        )
        expected = pair.prefill.alone(body)
        with growth(pair.prefill, RELEASED, 1, reason="pulled"):
            with crowded(pair.decode) as wait_until_queued:
                answer = background(pair.tokens, body)
                wait_until_queued()
                with growth(pair.prefill, RELEASED, 1, reason="expired"):
                    pair.prefill.prefill(new_prompt(99))  # a later hold, which nobody renews
                assert not answer.done() and pair.prefill.blocks_in_use()
            assert answer.result() == expected
        pair.prefill.wait_until_free()

    def test_blocks_whose_lease_ran_out_are_not_read(self, instances):
        prefill, prompt = instances["remote"], new_prompt(99)
        with growth(prefill, RELEASED, 1, reason="expired"):
            request = prefill.prefill(prompt)
        expected = prefill.alone({"prompt": prompt})
        for decode in (instances["plain"], instances["coarse"]):
            with failed_load(decode):
                check_policy(decode, decode.send(COMPLETIONS, request), expected)
        prefill.wait_until_free()

    @pytest.mark.parametrize("prefill", ["coarse", "wide"])
    def test_an_abort_in_the_queue(self, instances, stack, prefill):
        pair = Pair(stack, instances[prefill], instances["plain"])
        with crowded(pair.decode) as wait_until_queued:
            with growth(pair.prefill, RELEASED, pair.prefill.width, reason="declined"):
                client = pair.proxy.send(COMPLETIONS, {**GREEDY, "prompt": new_prompt(99)})
                wait_until_queued()
                assert pair.prefill.blocks_in_use()
                client.close()
            pair.prefill.wait_until_free()
        pair.decode.wait_until_free()

    @pytest.mark.parametrize("decode", ["plain", "wide"])
    def test_an_abort_during_the_load(self, instances, stack, decode):
        pair, relay = Pair(stack, instances["remote"], instances[decode]), Relay()
        prompt = new_prompt(900)
        with relay, growth(pair.prefill, RELEASED, 1):
            start_slow_load(relay, pair.decode, pair.prefill.prefill(prompt)).close()
            wait_for(lambda: pair.decode.requests() == 0, "the abort")
            relay.throttle(1, seconds=0)
            pair.decode.wait_until_free()
            pair.prefill.wait_until_free()
        prompt += new_prompt(40)  # would meet half-written blocks, if they had been cached
        assert pair.tokens({"prompt": prompt}) == pair.prefill.alone({"prompt": prompt})
        pair.prefill.wait_until_free()

    @pytest.mark.parametrize("decode", ["plain", "coarse", "wide"])
    def test_a_cut_connection(self, instances, stack, decode):
        check_cut(stack, instances["remote"], instances[decode])

    def test_a_load_goes_on_after_a_cut_that_heals(self, instances, stack):
        prefill, decode, prompt = instances["remote"], instances["plain"], new_prompt(900)
        relay, expected = stack.enter_context(Relay()), prefill.alone({"prompt": prompt})
        with loading(prefill, decode):
            client = start_slow_load(relay, decode, prefill.prefill(prompt))
            relay.cut()
            relay.throttle(1, seconds=0)
            with contextlib.closing(client):
                assert tokens_of(json.load(client.getresponse())) == expected

    def test_a_killed_decode(self, instances, stack):
        prefill, decode, relay = instances["remote"], instances["coarse"], Relay()
        with relay, growth(prefill, RELEASED, 1):
            with contextlib.closing(
                start_slow_load(relay, decode, prefill.prefill(new_prompt(900)))
            ):
                decode.kill()
            decode.start()
        prefill.wait_until_free()
        Pair(stack, prefill, decode).check(new_prompt(99))

    def test_a_killed_prefill_and_its_restart(self, instances, stack):
        prefill, decodes = instances["remote"], [instances["plain"], instances["coarse"]]
        pairs = [Pair(stack, prefill, decode) for decode in decodes]
        for pair in pairs:
            pair.check(new_prompt(99))  # so that decode has a link to lose
        prompts = {"loading": new_prompt(900), "down": new_prompt(99), "back": new_prompt(99)}
        expected = {moment: prefill.alone({"prompt": prompts[moment]}) for moment in prompts}
        held = {
            (moment, decode): prefill.prefill(prompts[moment])
            for moment, decode in itertools.product(("down", "back"), decodes)
        }

        with failed_load(decodes[0]), failed_load(decodes[1]):
            relays = [stack.enter_context(Relay()) for _ in decodes]
            clients = [
                start_slow_load(relay, decode, prefill.prefill(prompts["loading"]))
                for relay, decode in zip(relays, decodes, strict=True)
            ]
            prefill.kill()
            for relay in relays:
                relay.cut()  # or it would go on to deliver what the sockets had buffered
            for decode, client in zip(decodes, clients, strict=True):
                check_policy(decode, client, expected["loading"])

        def check_lost_hold(moment):
            for decode in decodes:
                with failed_load(decode):
                    client = decode.send(COMPLETIONS, held[moment, decode])
                    check_policy(decode, client, expected[moment])

        check_lost_hold("down")
        assert pairs[0].proxy.request(COMPLETIONS, {"prompt": [1]})[0] == 502

        prefill.start()
        prefill.ready()
        # Another prompt now lies at the same address.
        assert addresses_in(prefill.prefill(new_prompt(900))) == addresses_in(
            held["back", decodes[0]]
        )
        check_lost_hold("back")
        prefill.wait_until_free()
        for pair in pairs:
            pair.check(new_prompt(99))


class TestSlidingWindowHybrid:
    @pytest.fixture(scope="class")
    @staticmethod
    def instances(tmp_path_factory):
        folder = tmp_path_factory.mktemp("windowed")
        with running(
            folder,
            models.random_model(folder, "windowed"),
            plain={"fabric": "tcp", "lease": LEASE},
            wide={"width": 2, "policy": "recompute"},
        ) as instances:
            yield instances

    def test_the_model(self, instances):
        check_every_block_matters(instances["plain"])

    @pytest.mark.parametrize(("prefill", "decode"), [("plain", "wide"), ("wide", "plain")])
    def test_tokens(self, instances, stack, background, prefill, decode):
        pair, prompt = Pair(stack, instances[prefill], instances[decode]), new_prompt(400)
        # Half the layers need all ten blocks, and the others only the two that the window covers.
        with growth(pair.decode, RECEIVED, (10 + 2) * BLOCK * models.RANDOM_BYTES_A_TOKEN // 2):
            pair.check(prompt[: 10 * BLOCK - 4])
        lengths = (5, models.WINDOW, models.WINDOW + 1, 64, 65, 79, 80, 81)
        pair.check_together([new_prompt(n) for n in lengths], background)

        prompt = new_prompt(300)
        pair.check(prompt[:65])
        pair.check(prompt[:100], cached=64)
        pair.check(prompt, cached=96)

    def test_a_cut_connection(self, instances, stack):
        check_cut(stack, instances["plain"], instances["wide"])


@pytest.mark.parametrize("kind", ["mla", "recurrent"])
def test_other_kinds_of_cache(kind, tmp_path, stack, background):
    model = models.random_model(tmp_path, kind)
    plain, wide = stack.enter_context(
        running(tmp_path, model, plain={}, wide={"width": 2})
    ).values()
    check_agrees_with_transformers(plain)
    check_every_block_matters(plain)
    for pair in (Pair(stack, plain, wide), Pair(stack, wide, plain)):
        prompt = new_prompt(290)
        pair.check(prompt[:65])
        pair.check(prompt, cached=0 if kind == "mla" else 64)  # on a CPU, MLA has no prefix cache
        pair.check_together([new_prompt(n) for n in (2, 31, 32, 33, 64, 65, 200)], background)
