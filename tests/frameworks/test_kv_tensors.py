"""KV caches over the tensors of PyTorch and JAX."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import podlink


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_torch_works_in_place_on_both_kinds_of_cache(dtype):
    with podlink.Node(fabric="shm") as far, podlink.Node(fabric="shm") as near:
        served = far.allocate_cache("kv", tensors=1, shape=(4, 2), dtype=dtype)
        torch.from_dlpack(served.tensors[0]).copy_(torch.arange(8.0).reshape(4, 2))
        own = torch.zeros(4, 2, dtype=dtype)
        cache = near.register_cache("kv", [own])
        near.link(far.address).pull("kv", torch.tensor([3, 1]), cache, [0, 1]).wait()
        assert own[:2].float().tolist() == [[6, 7], [2, 3]]
        assert torch.from_dlpack(cache.tensors[0]).data_ptr() == own.data_ptr()
        assert torch.from_dlpack(cache.tensors[0]).dtype == dtype
        assert np.asarray(cache.tensors[0]).astype(float)[0].tolist() == [6, 7]


def test_a_jax_array_is_a_source():
    with podlink.Node() as far, podlink.Node() as near:
        far.register_cache("kv", [jnp.arange(8, dtype=jnp.bfloat16).reshape(4, 2)])
        cache = near.allocate_cache(None, 1, (1, 2), "bfloat16")
        near.link(far.address).pull("kv", [2], cache, [0]).wait()
        assert cache.tensors[0].astype(float).tolist() == [[4, 5]]


def test_a_tensor_on_another_device_is_refused():
    with podlink.Node() as node, pytest.raises(podlink.Error, match="tensor 0.*on device meta"):
        node.register_cache("kv", [torch.zeros(4, 2, device="meta")])
