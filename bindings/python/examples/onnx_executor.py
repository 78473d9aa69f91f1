"""Runs ONNX models in another process, through a master whose executor is ONNX Runtime.

The client sends a model as its session's graph, and compares each step with a direct run.

    pip install onnx onnxruntime
    python onnx_executor.py [FABRIC]
"""

import multiprocessing
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import podlink


class OnnxExecutor(podlink.Executor):
    """A graph is a serialised model. Feeds and fetches are the model's inputs and outputs."""

    def open(self, graph_def: bytes, config: bytes) -> Any:
        try:
            return onnxruntime.InferenceSession(graph_def, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise podlink.Error(podlink.Code.INVALID_ARGUMENT, f"not a model: {error}") from error

    def plan(self, graph: Any, feeds: list[str], fetches: list[str], targets: list[str]) -> None:
        outputs = {output.name for output in graph.get_outputs()}
        if unknown := {*fetches, *targets} - outputs:
            raise podlink.Error(podlink.Code.NOT_FOUND, f"the model has no output {min(unknown)!r}")

    def run(self, graph: Any, step: podlink.Step) -> Mapping[str, Any]:
        options, call = onnxruntime.RunOptions(), podlink.current_call()

        def stop_when_unwanted() -> None:
            call.wait()  # also returns when the step is over
            options.terminate = True

        threading.Thread(target=stop_when_unwanted, daemon=True).start()
        names = step.fetches + step.targets
        return dict(zip(names, graph.run(names, step.feeds, options), strict=True))


def serve(pipe: Connection, fabric: str) -> None:
    with podlink.Node(fabric=fabric) as node, podlink.Master(executor=OnnxExecutor()) as master:
        node.serve_master(master)
        pipe.send_bytes(node.address.encode())
        pipe.poll(None)  # until the client closes its end


def classifier(random: np.random.Generator) -> bytes:
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        classifier (float[N, 784] pixels) => (float[N, 10] scores, int64[N] label) {
            weighted = MatMul(pixels, first)
            hidden = Relu(weighted)
            logits = MatMul(hidden, second)
            scores = Softmax(logits)
            label = ArgMax<axis = 1, keepdims = 0>(logits)
        }""")
    for name, shape in ("first", (784, 512)), ("second", (512, 10)):
        weights = random.normal(0, 0.05, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return bytes(model.SerializeToString())


def main(fabric: str = "auto") -> None:
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    server = context.Process(target=serve, args=(far_end, fabric))
    server.start()
    far_end.close()

    random = np.random.default_rng(0)
    model = classifier(random)
    direct = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    with pipe, podlink.Node(fabric=fabric) as node:
        master = node.connect_master(pipe.recv_bytes().decode(), timeout=30)
        session = master.create_session(model)
        for rows in (1, 32, 1024):
            feeds = {"pixels": random.random((rows, 784), np.float32)}
            fetched = master.run_step(session, feeds, ["scores", "label"])
            for name, expected in zip(fetched, direct.run(list(fetched), feeds), strict=True):
                np.testing.assert_array_equal(fetched[name], expected, strict=True)
            print(f"a batch of {rows}: the remote step equals the direct run")
    server.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
