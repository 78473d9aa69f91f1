"""KV caches over the tensors of PyTorch and JAX."""

from multiprocessing.reduction import ForkingPickler

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import linked_nodes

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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_torch_views_of_one_allocation_are_a_cache_and_all_of_it_is_a_region(dtype):
    with linked_nodes("shm") as (far, near, peer):
        theirs, pages = torch.randn(2, 3, 4, 5, 6).to(dtype), torch.zeros(3, 2, 6, 2, 6).to(dtype)
        far.register_cache("kv", list(theirs))
        views = pages[:, :, :5].permute(1, 0, 3, 2, 4)
        cache = near.register_cache(None, list(views))
        peer.pull("kv", [2, 0, 1], cache, range(3), remote_slice=np.s_[2:]).wait()
        assert torch.equal(views.float(), theirs.float()[:, [2, 0, 1], 2:])
        assert not pages[:, :, 5].float().any()
        assert torch.from_dlpack(cache.tensors[1]).stride() == views[1].stride()

        region = near.register_region(None, pages)
        cache.close()
        with pytest.raises(RuntimeError, match="not resizable|registered as a podlink cache"):
            pages.untyped_storage().resize_(0)
        peer.pull_ranges("kv", region, [(0, 0, 4)], remote_layers=range(1, 2)).wait()
        assert torch.equal(*(t.view(torch.uint8).flatten()[:4] for t in (pages, theirs[1])))


def test_a_jax_array_is_a_source():
    with podlink.Node() as far, podlink.Node() as near:
        far.register_cache("kv", [jnp.arange(8, dtype=jnp.bfloat16).reshape(4, 2)])
        cache = near.allocate_cache(None, 1, (1, 2), "bfloat16")
        near.link(far.address).pull("kv", [2], cache, [0]).wait()
        assert cache.tensors[0].astype(float).tolist() == [[4, 5]]


def test_a_tensor_on_another_device_is_refused():
    with podlink.Node() as node, pytest.raises(podlink.Error, match="tensor 0.*on device meta"):
        node.register_cache("kv", [torch.zeros(4, 2, device="meta")])


@pytest.fixture
def nodes():
    with linked_nodes() as (far, near, peer):
        far.register_cache("kv", list(torch.full((2, 16, 1024), 7.0)))
        yield far, near, peer


def pull(peer, cache, **options):
    peer.pull("kv", range(16), cache, range(16), **options).wait()


MOVES = {
    "resize_": lambda tensor: tensor.detach().resize_(64, 1024),
    "out": lambda tensor: torch.ones(64, 1024, out=tensor.detach().resize_(0)),
    "storage": lambda tensor: tensor.untyped_storage().resize_(0),
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "Queue.put": ForkingPickler.dumps,
}
FORMS = {"views": list, "parameters": lambda whole: list(map(torch.nn.Parameter, whole))}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_storage_refuses_to_move_until_its_last_cache_is_closed(nodes, form, move):
    _, near, peer = nodes
    whole = torch.zeros(2, 16, 1024)
    tensors = form(whole)
    first, second = (near.register_cache(None, tensors) for _ in range(2))
    first.close()
    with pytest.raises(RuntimeError, match="not resizable|registered as a podlink cache"):
        move(tensors[1])
    pull(peer, second)
    assert (whole == 7).all()
    second.close()
    move(tensors[1])


def test_a_tensor_that_is_shared_already_can_be_sent_but_not_resized(nodes):
    _, near, peer = nodes
    tensors = [torch.zeros(16, 1024).share_memory_() for _ in range(2)]
    cache = near.register_cache(None, tensors)
    sent = ForkingPickler.loads(ForkingPickler.dumps(tensors[0]))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensors[0].untyped_storage().resize_(0)
    pull(peer, cache)
    assert (sent == 7).all()


def test_arrays_from_a_closed_cache_keep_the_storage_in_place(nodes):
    own = torch.ones(16, 1024)
    with nodes[1].register_cache(None, [own]) as cache:
        row = cache.tensors[0][3]
    with pytest.raises(RuntimeError, match="not resizable"):
        own.untyped_storage().resize_(0)
    del own
    assert row.sum() == 1024


@pytest.mark.parametrize("of_a_view", [False, True])
@pytest.mark.parametrize(
    "replace",
    [torch.Tensor.set_, lambda tensor, other: setattr(tensor, "data", other)],
    ids=["set_", "data"],
)
def test_a_tensor_that_is_given_other_memory_fails_the_next_local_use(nodes, replace, of_a_view):
    far, near, peer = nodes
    tensors = [torch.zeros(16, 1024) for _ in range(2)]
    cache = near.register_cache("near", [each[:] for each in tensors] if of_a_view else tensors)
    replace(tensors[1], torch.zeros(16, 1024))
    for use in (
        lambda: pull(peer, cache),
        lambda: pull(peer, cache, layers=range(1, 2)),
        lambda: peer.push(cache, [0], "kv", [0]),
        lambda: peer.pull_held("key", cache, [0]),
        lambda: near.hold("key", cache, [0]),
    ):
        with pytest.raises(podlink.Error, match="tensor 1 of cache 'near' has other memory"):
            use()
    pull(peer, cache, layers=range(1))
    assert (tensors[0] == 7).all()
    # A peer still reaches the old memory, which is not freed.
    bystanders = [torch.zeros(16, 1024) for _ in range(8)]
    nines = far.register_cache(None, list(torch.full((2, 16, 1024), 9.0)))
    far.link(near.address).push(nines, range(16), "near", range(16)).wait()
    assert (cache.tensors[1] == 9).all() and not any(each.any() for each in bystanders)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_over_a_read_only_mapping_is_only_a_source(nodes, tmp_path):
    _, near, peer = nodes
    np.save(tmp_path / "a.npy", np.ones((2, 16, 1024), np.float32))
    mapped = torch.from_numpy(np.load(tmp_path / "a.npy", mmap_mode="r"))
    with pytest.raises(podlink.Error, match="cannot be written to"):
        pull(peer, near.register_cache(None, list(mapped)))
