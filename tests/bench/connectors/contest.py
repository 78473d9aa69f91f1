"""Runs the connectors in turns. Arguments: the file for the rows, and the settings as JSON."""

import functools
import itertools
import json
import logging
import sys
from pathlib import Path

import report
from harness import Sample, Settings, Target, cpu_seconds, summarize, take_turns
from kv import ends, pairs
from kv.pairs import PEERS, Contender
from suite_vllm import works

from connectors.engine import LAYERS, MAX_TOKENS, PAGE_BYTES, Engine, model_config

OURS = "PodlinkConnector"
_names = (f"request-{number}" for number in itertools.count())


def contenders_on(fabric, model):
    """They are forked, since importing vLLM takes each process a gigabyte and many seconds."""
    ours = {
        "kv_connector": OURS,
        "kv_connector_module_path": "podlink.vllm",
        # The harness freezes a contender between its turns.
        "kv_connector_extra_config": {"fabric": fabric, "peer_timeout": 3600},
    }
    contenders = {OURS: Contender(Engine, (model, ours), forked=True)}
    for name, peer in PEERS.items():
        if peer.end is not ends.Nixl or f" {fabric} " not in name:
            continue
        for threads in (0, 4):
            settings = {"ucx_backend_params": peer.arguments[0], "num_threads": threads}
            theirs = {"kv_connector": "NixlConnector", "kv_connector_extra_config": settings}
            title = f"NixlConnector ({name.partition('(')[2][:-1]}, {threads} threads)"
            contenders[title] = Contender(Engine, (model, theirs), "nixl", peer.environment, True)
    return contenders


def serve(pair, tokens, shuffled):
    """Prefill goes on stepping while decode loads, as it waits for its blocks to be released."""
    decode, prefill, request = pair.near, pair.far, (next(_names), tokens, shuffled)
    with pair.awake():
        params, blocks = prefill.call("prefill", *request)
        before = cpu_seconds(decode.pid, prefill.pid)
        prefill.start("drain")
        seconds = decode.call("load", *request, params)
        used = cpu_seconds(decode.pid, prefill.pid) - before
        decode.call("drain")
        prefill.result()
        decode.call("check_loaded", blocks)
    return Sample(seconds * 1e3, used, len(blocks) * LAYERS * PAGE_BYTES)


def run(settings):
    model = model_config()
    for fabric, wanted in works(settings).items():
        field = contenders_on(fabric, model)
        with pairs.started(settings, field, field) as (contenders, notes):
            for pair in contenders.values():
                with pair.awake():
                    pair.far.call("fill")
                serve(pair, MAX_TOKENS - 1, False)  # shakes hands, and puts every page to use
            for work, (tokens, shuffled, bound) in wanted.items():
                turns = {
                    name: functools.partial(serve, pair, tokens, shuffled)
                    for name, pair in contenders.items()
                }
                samples = take_turns(turns, settings.turns)
                target = Target(OURS, [name for name in field if name != OURS], at_most=bound)
                size = f"Llama-3-8B: {samples[OURS][0].nbytes >> 20} MiB"
                row = summarize(work, "ms", samples, [target], [*notes, size])
                yield pairs.with_best_settings(row)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    report.save(list(run(Settings(**json.loads(sys.argv[2])))), {}, Path(sys.argv[1]))
