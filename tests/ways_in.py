"""The ways in which a tensor enters podlink. Each returns what comes out at the other end."""

import ctypes

import numpy as np

import podlink
from podlink._batch import decoding, encoding
from podlink._ffi import native

retain = native.function("PodlinkBatchListHold", *[ctypes.POINTER(encoding.CBatchList)] * 2)


def through_library(*values):
    """Encodes values as batches, has the library copy them, and decodes the copies."""
    packer, retained = encoding.Packer(), encoding.CBatchList()
    for value in values:
        packer.add(value)
    retain(packer.pack(), retained)
    return decoding.decode_list(retained)


def fed(tensor):
    with podlink.Node() as node:
        node.serve("feed", [{"x": tensor}])
        return next(node.read("feed", node.address))["x"]


def from_a_task_runner(tensor):
    with podlink.FirstComeFirstServedTaskRunner([tensor]) as runner:
        return runner.get_next().element


def _call(function, *arguments):
    with podlink.Node() as far, podlink.Node() as near, far.expose("function", function):
        return near.link(far.address).call("function", *arguments)


def as_an_argument(tensor):
    return _call(lambda x: x, tensor)


def as_a_result(tensor):
    return _call(lambda: tensor)


def lent_to_a_step(tensor):
    with podlink.Node() as node, podlink.Master({"copy": np.copy}) as master:
        node.serve_master(master)
        client = node.connect_master(node.address)
        session = client.create_session("input x\ny = copy(x)")
        return client.run_step(session, {"x": tensor}, ["y"])["y"]


def as_a_response(tensor):
    responses = []
    with podlink.ResponseCache() as cache:
        cache.queue_request(1, 1, lambda response, is_dead, error: responses.append(response))
        cache.on_request_finished(1, tensor)
    return responses[0]


def registered(tensor):
    with podlink.Node() as far, podlink.Node() as near:
        source = far.register_cache("kv", [tensor])
        copy = near.allocate_cache(None, 1, source.shape, source.dtype)
        blocks = range(source.shape[0])
        near.link(far.address).pull("kv", blocks, copy, blocks).wait()
        return copy.tensors[0]


COPYING = [fed, from_a_task_runner, as_an_argument, as_a_result, lent_to_a_step, as_a_response]
