"""PyTorch's CUDA tensors as caches, with no GPU.

PyTorch cannot start CUDA on the stand-in for the driver, but it can describe the stand-in's memory.
Its current stream is the one thing that is replaced.
"""

import os

from helpers import ROOT, run_script

SOURCE = """
import types

import driver
import numpy as np
import pytest
import torch

import podlink

memory = driver.DeviceArray(np.zeros((3, 4, 8), np.int16))
device, stream = torch.device("cuda", 0), driver.Stream()
torch.cuda.current_stream = {0: types.SimpleNamespace(cuda_stream=stream.handle)}.get
storage = torch._C._construct_storage_from_data_pointer(memory.address, device, memory.nbytes)


def view(offset, size=(4, 8), stride=(8, 1)):
    described = dict(size=size, stride=stride, storage_offset=offset, dtype=torch.bfloat16)
    described |= dict(data_ptr=memory.address, nbytes=memory.nbytes, device=device)
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(described, storage)


with podlink.Node() as owner, podlink.Node() as node:
    served = owner.allocate_cache("kv", 2, (4, 8), "bfloat16")
    for index, tensor in enumerate(served.tensors):
        tensor.view(np.int16)[:] = index + 1
    tensors = [view(32), view(64)]
    cache = node.register_cache(None, tensors)
    assert (cache.shape, cache.dtype) == ((4, 8), "bfloat16") and cache.tensors[1] is tensors[1]

    resume = stream.stall()
    stream.fill(memory, 255)
    pull = node.link(owner.address).pull("kv", [0], cache, [3], None)
    assert not pull.done(0.2)
    resume()
    pull.wait()
    want = np.full(memory.shape, -1)
    want[1:, 3] = [[1], [2]]
    assert np.array_equal(memory.read(), want)

    with pytest.raises(RuntimeError, match="registered as a podlink cache"):
        tensors[0].untyped_storage().resize_(0)
    cache.close()
    assert "resize_" not in vars(storage)

    served.tensors[0].view(np.int16)[2] = range(8)
    turned = node.register_cache(None, [view(start, (4, 8), (1, 4)) for start in (0, 64)])
    peer = node.link(owner.address)
    peer.pull("kv", [2], turned, [1], local_slice=np.s_[:4], remote_slice=np.s_[::-2]).wait()
    want[0].flat[1:16:4], want[2].flat[1:16:4] = [7, 5, 3, 1], 2
    assert np.array_equal(memory.read(), want)
    with pytest.raises(podlink.Error, match="as in a broadcast view"):
        node.register_cache(None, [view(0, (4, 8), (0, 1))])
    with pytest.raises(podlink.Error, match="tensor 1.*not on a GPU"):
        node.register_cache(None, [view(0), torch.zeros(4, 8)])
"""


def test_views_of_one_storage_follow_the_current_stream():
    environment = os.environ | {"LD_LIBRARY_PATH": str(ROOT / "out" / "cuda")}
    environment["PYTHONPATH"] += os.pathsep + str(ROOT / "tests" / "devices")
    run_script(SOURCE, env=environment)
