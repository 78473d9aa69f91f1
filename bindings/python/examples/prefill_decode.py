"""Prefill in one process and decode in another, with a real model and a paged KV cache.

    python prefill_decode.py [--cut] [PROMPT ...]

The decoder sends each prompt with a call, pulls its blocks by key, and generates. The tokens are
compared with those of a one-process run. It needs torch and transformers.
"""

import argparse
import contextlib
import math
import multiprocessing
import random
import socket
import sys
import threading
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import podlink

MODEL = "distilbert/distilgpt2"
BLOCKS, BLOCK_TOKENS, NEW_TOKENS = 128, 16, 16
TIMEOUT = 120.0
PROMPTS = [
    "The quickest way to move a tensor between two processes is",
    " ".join(f"On day {day} the ship sailed {day * 7 % 23} miles." for day in range(1, 45)),
]


def load_model():
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)


def paged_cache(node, config):
    """Keys and values of each layer in turn. With no name, peers reach only what is held."""
    shape = (BLOCKS, BLOCK_TOKENS, config.n_head, config.n_embd // config.n_head)
    cache = node.allocate_cache(None, tensors=2 * config.n_layer, shape=shape, dtype="float32")
    return cache, [torch.from_dlpack(tensor) for tensor in cache.tensors]


def places(blocks, tokens):
    """The block of each token, and its row there."""
    positions = torch.arange(tokens)
    return torch.tensor(blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS


def serve_prefill(fabric, pipe):
    model, node = load_model(), podlink.Node(fabric=fabric, peer_timeout=TIMEOUT)
    cache, pages = paged_cache(node, model.config)
    free, held, lock = random.sample(range(BLOCKS), BLOCKS), {}, threading.Lock()

    def prefill(key, prompt):
        past = DynamicCache()
        logits = model(torch.tensor([prompt]), past, logits_to_keep=1).logits
        with lock:
            while event := node.next_cache_event(timeout=0):
                free.extend(held.pop(event.key))  # pulled, declined, expired, or the decoder died
            blocks = held[key] = [free.pop() for _ in range(math.ceil(len(prompt) / BLOCK_TOKENS))]
        states = [s for layer in past.layers for s in (layer.keys, layer.values)]
        for page, state in zip(pages, states, strict=True):
            page[places(blocks, len(prompt))] = state[0].transpose(0, 1)
        node.hold(key, cache, blocks, lease=TIMEOUT)
        return int(logits[0, -1].argmax())

    node.expose("prefill", prefill)
    pipe.send(node.address)
    with contextlib.suppress(EOFError):
        pipe.recv()  # until the decoder is done


def decode(model, pages, blocks, prompt_tokens, first_token):
    past = DynamicCache()
    states = [page[places(blocks, prompt_tokens)].transpose(0, 1)[None] for page in pages]
    for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
        past.update(keys, values, layer)
    tokens = [first_token]
    while len(tokens) < NEW_TOKENS and tokens[-1] != model.config.eos_token_id:
        logits = model(torch.tensor([tokens[-1:]]), past).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def generate_alone(model, prompt):
    inputs = torch.tensor([prompt])
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
    )
    return output[0, len(prompt) :].tolist()


class Cutter:
    """For --cut: relays a link's connections, and breaks them all in the middle of a pull."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.target, self.listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.lock, self.sockets, self.budget = threading.Lock(), [], math.inf
        threading.Thread(target=self.accept, daemon=True).start()

    def arm(self, blocks, block_bytes, count_arrived):
        self.blocks, self.count_arrived, self.budget = (
            blocks,
            count_arrived,
            blocks * block_bytes / 2,
        )

    def accept(self):
        while True:
            ends = [self.listener.accept()[0], socket.create_connection(self.target)]
            self.sockets += ends
            for direction in (ends, ends[::-1]):
                threading.Thread(target=self.forward, args=direction, daemon=True).start()

    def forward(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with self.lock:
                    self.budget -= len(data)
                    if self.budget < 0:
                        self.cut()
                destination.sendall(data)

    def cut(self):
        while not (arrived := self.count_arrived()):
            time.sleep(0.01)
        print(f"cut the connection with {arrived} of {self.blocks} blocks in place", flush=True)
        doomed, self.sockets, self.budget = self.sockets, [], math.inf
        for each in doomed:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def run_decoder(address, model, texts, cut):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    node = podlink.Node(fabric="tcp" if cut else "auto", peer_timeout=TIMEOUT)
    cache, pages = paged_cache(node, model.config)
    cutter = Cutter(address) if cut else None
    peer = node.link(cutter.address if cut else address, TIMEOUT)
    all_equal = True
    for number, text in enumerate(texts):
        prompt = tokenizer(text).input_ids[NEW_TOKENS - model.config.n_positions :]
        key = f"request {number}"
        first_token = peer.call("prefill", key, prompt, timeout=TIMEOUT)
        blocks = random.sample(range(BLOCKS), peer.claim(key, TIMEOUT))
        if cutter:
            for page in pages:
                page.fill_(math.nan)
            cutter.arm(len(pages) * len(blocks), pages[0][0].nbytes, lambda: count_written(pages))
        peer.pull_held(key, cache, blocks, timeout=TIMEOUT).wait()

        tokens = decode(model, pages, blocks, len(prompt), first_token)
        equal = tokens == generate_alone(model, prompt)
        all_equal &= equal
        print(f"{len(prompt)} tokens over {peer.fabric}, then {tokenizer.decode(tokens)!r}")
        print("equal to" if equal else "DIFFERENT from", "a one-process run", flush=True)
    print(f"calls sent again: {node.stats()['metrics']['counters']['rpc_calls_resent_total']}")
    node.close()
    return all_equal


def count_written(pages):
    return sum(int(page[:, -1, -1, -1].isfinite().sum()) for page in pages)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--cut", action="store_true", help="cut the connection in each pull")
    arguments = parser.parse_args()
    if not all(arguments.prompts):
        parser.error("a prompt is empty")
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    fabric = "tcp" if arguments.cut else "auto"
    context.Process(target=serve_prefill, args=(fabric, far_end), daemon=True).start()
    far_end.close()
    model = load_model()
    return 0 if run_decoder(pipe.recv(), model, arguments.prompts, arguments.cut) else 1


if __name__ == "__main__":
    sys.exit(main())
