"""Tensors whose memory is not their values: every way in takes the values, or refuses by type."""

import jax
import pytest
import tensorflow as tf
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from ways_in import COPYING, as_a_response, registered

import podlink
from podlink.torch import as_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VALUES = [[11.0, 22.0], [33.0, 44.0]]


def plain():
    return torch.tensor(VALUES)


def assert_refused(tensor, message):
    for way in (*COPYING, registered):
        with pytest.raises(podlink.Error, match=message):
            way(tensor)


def with_storage_of(nbytes, tensor):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def deleted():
    array = jax.numpy.ones(2)
    array.delete()
    return array


REFUSED = {
    "masked": (lambda: torch.masked.masked_tensor(plain(), plain() > 20), "MaskedTensor.*get_mask"),
    "fake": (lambda: FakeTensorMode().from_tensor(plain()), "FakeTensor .* no storage"),
    "meta": (lambda: plain().to("meta"), "on device meta"),
    "quantized": (lambda: torch.quantize_per_tensor(plain(), 1, 0, torch.qint8), "quantized"),
    "zero": (lambda: torch._efficientzerotensor((2, 2)), "storage"),
    "functional": (lambda: torch._to_functional_tensor(plain()), "storage"),
    "freed": (lambda: with_storage_of(0, plain()), "spans 16 bytes, but its storage has 0"),
    "freed view": (lambda: with_storage_of(0, plain()[1:]), "its storage has 0"),
    "shrunk": (lambda: with_storage_of(12, plain()[1:]), "spans 16 bytes, but its storage has 12"),
    "shrunk column": (lambda: with_storage_of(8, plain()[:, :1]), "spans 12 bytes"),
    "shrunk negative": (lambda: with_storage_of(8, plain()._neg_view()), "spans 16 bytes"),
    "lazy parameter": (torch.nn.UninitializedParameter, "UninitializedParameter"),
    "tf.variant": (lambda: tf.data.experimental.to_variant(tf.data.Dataset.range(2)), "tf.variant"),
    "tf.resource": (lambda: tf.Variable([1.0]).handle, "tf.resource"),
    "tf.qint8": (lambda: tf.constant([1], tf.qint8), "tf.qint8"),
    "jax key": (lambda: jax.random.key(0), "PRNGKeyArray"),
    "jax int4": (lambda: jax.numpy.ones(2, "int4"), "dtype int4"),
    "jax deleted": (deleted, "has been deleted"),
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_a_tensor_without_its_values_in_memory_is_refused(make, message):
    assert_refused(make(), message)


ONLY_IN_BATCHES = {
    "sparse": (lambda: plain().to_sparse_csr(), "sparse_csr.*to_dense"),
    "nested": (lambda: torch.nested.nested_tensor([plain()]), "it is nested"),
    "jagged": (lambda: torch.nested.nested_tensor([plain()], layout=torch.jagged), "NestedTensor"),
    "tf ragged": (lambda: tf.ragged.constant([["a"], []]), "RaggedTensor"),
    "tf sparse": (lambda: tf.sparse.from_dense([1, 0]), "SparseTensor"),
}


@pytest.mark.parametrize(("make", "message"), ONLY_IN_BATCHES.values(), ids=ONLY_IN_BATCHES)
def test_a_cache_refuses_a_tensor_of_several_parts(make, message):
    for way in as_a_response, registered:
        with pytest.raises(podlink.Error, match=message):
            way(make())


@pytest.mark.parametrize("items", [[["one", "żółć"], ["", b"\xff\0"]], "scalar", []])
def test_a_tf_string_comes_back_as_bytes_that_tensorflow_takes(items):
    tensor = tf.constant(items, tf.string)
    for way in COPYING:
        back = tf.convert_to_tensor(way(tensor), tf.string)
        assert back.shape == tensor.shape and tf.reduce_all(back == tensor)
    with pytest.raises(podlink.Error, match="tf.string"):
        registered(tensor)


@pytest.mark.parametrize("source", [lambda data: data, tf.data.Dataset.as_numpy_iterator])
def test_a_text_column_crosses_a_feed_beside_torch_tensors(node, source):
    columns = {"text": ["one", "two", "three"], "y": [1, 2, 3]}
    node.serve("text", source(tf.data.Dataset.from_tensor_slices(columns).batch(2)))
    batches = [as_tensors(batch) for batch in node.read("text", node.address)]
    assert [batch["text"].tolist() for batch in batches] == [[b"one", b"two"], [b"three"]]
    assert torch.cat([batch["y"] for batch in batches]).tolist() == [1, 2, 3]


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cpu", (1,))
        dist.destroy_process_group()


@pytest.mark.parametrize("placement", [Replicate(), Shard(0), Partial()], ids=str)
def test_a_dtensor_is_refused_with_a_way_out_that_works(mesh, placement):
    tensor = DTensor.from_local(plain(), mesh, [placement])
    assert_refused(tensor, "DTensor .*full_tensor")
    assert as_a_response(tensor.full_tensor()).tolist() == VALUES


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_a_tensor_inside_a_transform_is_refused(transform):
    def function(x):
        with pytest.raises(podlink.Error, match="storage"):
            as_a_response(x)
        return x.sum()

    transform(function)(plain())


def test_the_result_of_a_collective_is_waited_for(mesh):
    for way in COPYING:
        assert way(all_reduce(plain(), "sum", mesh)).tolist() == VALUES
    with pytest.raises(podlink.Error, match=r"AsyncCollectiveTensor .*\.wait\(\)"):
        registered(AsyncCollectiveTensor(plain()))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("way", [*COPYING, registered])
@pytest.mark.parametrize("wrap", [torch.nn.Parameter, lambda x: x.as_subclass(Tagged)])
def test_a_subclass_that_has_its_values_is_taken(way, wrap):
    assert way(wrap(plain())).tolist() == VALUES


@pytest.mark.parametrize(
    ("tensor", "values"),
    [(torch.tensor([[1 + 2j]]).conj(), [[1 - 2j]]), (torch.tensor([[1 + 2j]]).conj().imag, [[-2]])],
    ids=["conjugate", "negative"],
)
def test_a_lazy_sign_is_applied_to_a_copy_and_refused_in_place(tensor, values):
    for way in COPYING:
        assert way(tensor).tolist() == values
    with pytest.raises(podlink.Error, match="conjugate or negative bit"):
        registered(tensor)


@pytest.mark.parametrize("constant", [tf.constant, jax.numpy.array])
def test_a_constant_tensor_is_never_written_to(constant):
    tensor = constant(VALUES)
    with podlink.Node() as far, podlink.Node() as near:
        far.allocate_cache("kv", 1, (2, 2), "float32")
        cache = near.register_cache(None, [tensor])
        with pytest.raises(podlink.Error, match="cannot be written to"):
            near.link(far.address).pull("kv", [0], cache, [0]).wait()
    assert registered(tensor).tolist() == VALUES
