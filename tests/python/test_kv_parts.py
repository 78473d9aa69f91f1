"""Strided caches, regions, slices and parts: examples, and what is refused."""

import mmap

import numpy as np
import pytest
from helpers import TIMEOUT, linked_nodes, raises

from podlink import Code, Part

BAD, OUTSIDE = Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE


class Scene:
    """Both sides have two tensors of 4 blocks of 4 by 6 items, and the far one a region too."""

    def __init__(self, far, near, peer):
        self.far, self.near, self.peer = far, near, peer
        self.theirs = np.arange(1, 193, dtype=np.int16).reshape(2, 4, 4, 6)
        self.ours, self.bytes = np.zeros_like(self.theirs), bytearray(range(1, 17))
        self.served = far.register_cache("kv", list(self.theirs))
        self.cache = near.register_cache(None, list(self.ours))
        far.register_region("region", self.bytes)

    def part(self, blocks=(0,), **fields):
        return Part(self.cache, blocks, **{"remote": "kv", "remote_blocks": blocks, **fields})

    def ranges(self, *rows, remote="kv", **fields):
        return Part(self.cache, remote=remote, ranges=rows, **fields)

    def assert_untouched(self):
        assert not self.ours.any() and self.theirs.all() and all(self.bytes)


@pytest.fixture
def scene(fabric):
    with linked_nodes(fabric) as nodes:
        yield Scene(*nodes)


def both(scene, index, **fields):
    return scene.part(local_slice=index, remote_slice=index, **fields)


# Each follows a good part, which must not move either.
MISTAKES = {
    "shapes": (lambda s: s.part(local_slice=np.s_[:2]), BAD, r"sliced block shape is \[\d 6\] in"),
    "dropped axis": (lambda s: s.part(local_slice=0, remote_slice=np.s_[:1]), BAD, "shape is"),
    "empty": (lambda s: both(s, np.s_[:, 3:3]), OUTSIDE, "selects nothing on axis 1"),
    "remote index": (lambda s: s.part(local_slice=3, remote_slice=4), OUTSIDE, "nothing on axis 0"),
    "local index": (lambda s: s.part(local_slice=-5, remote_slice=0), OUTSIDE, "nothing on axis 0"),
    "huge index": (lambda s: both(s, 2**70), OUTSIDE, "nothing on axis 0"),
    "axes": (lambda s: both(s, np.s_[:, :, :]), BAD, "has 3 axes.*after the axis of the blocks"),
    "ellipses": (lambda s: both(s, (..., ...)), BAD, "one ellipsis"),
    "step": (lambda s: both(s, np.s_[::0]), BAD, "local_slice.*a step is 0"),
    "list": (lambda s: both(s, [0, 1]), BAD, "local_slice must be slices"),
    "array": (lambda s: both(s, np.arange(2)), BAD, "would make a copy"),
    "mask": (lambda s: both(s, True), BAD, "would make a copy"),
    "new axis": (lambda s: both(s, np.s_[None, :]), BAD, "local_slice must be slices"),
    "float": (lambda s: both(s, np.s_[:2.0]), BAD, "local_slice must be slices"),
    "block": (lambda s: s.part(remote_blocks=[4]), OUTSIDE, "block 4"),
    "lengths": (lambda s: s.part(remote_blocks=[0, 1]), BAD, "list has . blocks, but"),
    "no remote blocks": (lambda s: s.part(remote_blocks=None), BAD, "list has . blocks, but"),
    "layers": (lambda s: s.part(layers=range(1), remote_layers=range(2)), BAD, "layer count"),
    "unknown cache": (lambda s: s.part(remote="other"), Code.NOT_FOUND, '"other"'),
    "no remote": (lambda s: s.part(remote=None), BAD, "name of the peer's cache, not None"),
    "select": (lambda s: s.part(select=[0]), BAD, "hold"),
    "no cache": (lambda s: Part(s.ours, [0], remote="kv"), BAD, "must be a podlink.Cache"),
    "not a part": (lambda s: (s.cache, [0]), BAD, "must be a podlink.Part, not a tuple"),
    "blocks and ranges": (lambda s: s.part(ranges=[(0, 0, 1)]), BAD, "both blocks and byte"),
    "slices and ranges": (lambda s: s.ranges((0, 0, 1), local_slice=0), BAD, "both slices and"),
    "range": (lambda s: s.ranges((190, 190, 3)), OUTSIDE, "ends at byte 193"),
    "two units": (lambda s: s.ranges((0, 0, 1)), BAD, "one by blocks and one by byte ranges"),
    "twice": (lambda s: both(s, (1, 2), blocks=[3]), BAD, "0 and 1 both write.*block 3"),
}


@pytest.mark.parametrize("way", ["pull_parts", "push_parts"])
def test_one_bad_part_is_named_and_none_moves(scene, way):
    for name, (make, code, message) in MISTAKES.items():
        print(name)
        with raises(code, message) as caught:
            getattr(scene.peer, way)([scene.part([3]), make(scene)], TIMEOUT).wait()
        assert "part 1" in str(caught.value) or "parts 0 and 1" in str(caught.value)
        scene.assert_untouched()


def test_the_list_of_parts_has_bounds(scene):
    with raises(BAD, "must be a list of podlink.Part, not a Part"):
        scene.peer.pull_parts(scene.part())
    with raises(BAD, "4097 parts, but the limit is 4096"):
        scene.peer.pull_parts([scene.part([])] * 4097)
    with raises(BAD, "part"):
        scene.peer.pull_parts([])
    inbox = scene.near.register_region(None, bytearray(4096))
    parts = (Part(inbox, remote="region", ranges=[(i % 16, i, 1)]) for i in range(4096))
    scene.peer.pull_parts(parts, TIMEOUT, tag="all").wait()
    assert inbox.tensors[0].tobytes() == scene.bytes * 256
    assert [e.tag for e in iter(lambda: scene.far.next_cache_event(0), None)] == ["all"]


def test_ranges_of_two_parts_may_touch_but_not_overlap(scene):
    with raises(BAD, "parts 0 and 1 both write to byte 3"):
        scene.peer.pull_parts([scene.ranges((0, 0, 4)), scene.ranges((0, 3, 2))], TIMEOUT).wait()
    scene.assert_untouched()
    scene.peer.pull_parts([scene.ranges((0, 0, 4)), scene.ranges((0, 4, 2))], TIMEOUT).wait()
    assert scene.ours[0, 0, 0].tolist() == [1, 2, 1, 0, 0, 0]


def test_a_push_with_one_read_only_destination_moves_nothing(scene):
    scene.far.register_cache("fixed", list(scene.theirs), read_only=True)
    with raises(Code.PERMISSION_DENIED, "part 1.*read-only") as caught:
        scene.peer.push_parts([scene.part(), scene.part([1], remote="fixed")], TIMEOUT).wait()
    assert '"fixed"' in str(caught.value)
    scene.assert_untouched()


def test_mistakes_with_holds(scene):
    peer, cache = scene.peer, scene.cache
    scene.far.hold("key", scene.served, [0], 10 * TIMEOUT)

    def pull(*parts, **options):
        return lambda: peer.pull_held("key", list(parts), timeout=TIMEOUT, **options).wait()

    for call, code, message in [
        (pull(Part(cache, [0], remote="kv")), BAD, "a cache's index there, not the name 'kv'"),
        (pull(Part(cache, [0], remote=-1)), BAD, "remote"),
        (pull(Part(cache, [0], remote_blocks=[0])), BAD, "the hold says which they are"),
        (pull(Part(cache, ranges=[(0, 0, 1)])), BAD, "a hold is pulled by blocks"),
        (pull(Part(cache, [0], select=[0, 0])), BAD, "2 blocks are selected.*list has 1"),
        (pull(Part(cache, [0], select=[-1])), OUTSIDE, "selected block -1"),
        (pull(Part(cache, [0]), select=[0]), BAD, "select belongs in each Part"),
        (pull(readers=0), BAD, "readers"),
        (pull(readers=2**20), BAD, "readers.* 1 to 65536"),
        (lambda: peer.pull_held("key", {cache: [0]}, 5.0), BAD, "pass timeout= by its name"),
        (lambda: peer.start_decline("key", readers=-1), BAD, "readers"),
        (lambda: peer.renew("key"), BAD, "a list of keys, not a str"),
        (lambda: peer.renew([7]), BAD, "a key must be"),
        (lambda: peer.renew(["key"], lease=0), BAD, "lease"),
        (lambda: scene.near.hold("k", {cache: [0]}, 5.0), BAD, "pass the lease as lease="),
        (lambda: scene.near.hold("k", {}), BAD, "1 to 4096 caches, not 0"),
        (lambda: scene.near.hold("k", {cache: [0], scene.served: [0]}), BAD, "cache 1: .*node"),
    ]:
        with raises(code, message):
            call()
    scene.assert_untouched()
    assert scene.far.withdraw("key")


def test_a_strided_cache_shows_its_shape_and_takes_no_byte_ranges(scene):
    views = [tensor.transpose(0, 2, 1) for tensor in scene.theirs]
    strided = scene.far.register_cache("turned", views)
    assert strided.shape == scene.peer.open_cache("turned", TIMEOUT).shape == (4, 6, 4)
    assert strided.tensors[1].strides == views[1].strides
    with raises(BAD, "the source has strides.*register its memory as a region"):
        scene.peer.pull_ranges("turned", scene.cache, [(0, 0, 2)], TIMEOUT).wait()
    with raises(BAD, r"block shape is \[6 4\] in the source, but \[4 6\]"):
        scene.peer.pull("turned", [0], scene.cache, [0], TIMEOUT).wait()
    scene.assert_untouched()


def test_views_that_cannot_be_one_cache(node):
    square = np.zeros((2, 4, 4), np.int16)
    with raises(BAD, r"tensor 1 has strides of \(2, 8\) bytes, but tensor 0 has \(8, 2\)"):
        node.register_cache(None, [square[0], square[1].T])
    with raises(BAD, "tensors 0 and 1 share memory"):
        node.register_cache(None, [square[0, :, :3], square[0, :, 1:]])
    with raises(BAD, "shape"):
        node.register_cache(None, [square[0, :, :3], square[1, :, :2]])


def test_the_memory_under_a_view_stays_in_place(node):
    whole = np.zeros((4, 8), np.int16)
    with node.register_cache(None, [whole[::-1, ::2]]), pytest.raises(ValueError):
        whole.resize((400, 8), refcheck=False)
    whole.resize((400, 8), refcheck=False)


def test_a_region_is_any_dense_memory(scene):
    array, pages = np.zeros((2, 4), np.int16), mmap.mmap(-1, 16)
    for memory in (array,), (pages,), (array.ctypes.data, 16), (np.uint64(array.ctypes.data), 16):
        array[:] = 0
        with scene.near.register_region(None, *memory) as region:
            assert (region.shape, region.dtype) == ((1, 16), "uint8")
            scene.peer.pull_ranges("region", region, [(0, 0, 16)], TIMEOUT).wait()
        assert bytes(pages if memory[0] is pages else array) == scene.bytes


def test_a_region_keeps_its_buffer_until_it_is_closed_and_is_then_stale(scene):
    source = scene.near.register_region(None, bytes(8))
    with scene.far.register_region("brief", memory := bytearray(8)):
        with pytest.raises(BufferError):
            memory.extend(bytes(1 << 20))
        scene.peer.open_cache("brief", TIMEOUT)
    with raises(Code.FAILED_PRECONDITION, "stale"):
        scene.peer.push_ranges(source, "brief", [(0, 0, 8)], TIMEOUT).wait()
    memory.extend(bytes(1 << 20))


def test_a_region_that_cannot_be_written_to_is_only_a_source(scene):
    pages = np.frombuffer(mmap.mmap(-1, 16, prot=mmap.PROT_READ), np.uint8)
    for memory in (bytes(16),), (pages.ctypes.data, 16):
        region = scene.near.register_region(None, *memory)
        with raises(Code.FAILED_PRECONDITION, "cannot be written to"):
            scene.peer.pull_ranges("region", region, [(0, 0, 1)])
    scene.peer.push_ranges(region, "region", [(0, 1, 2)], TIMEOUT).wait()
    assert list(scene.bytes[:4]) == [1, 0, 0, 4]


def test_what_is_no_region(node):
    array = np.zeros((4, 4), np.uint8)
    guard = mmap.mmap(-1, mmap.PAGESIZE, prot=0)
    for arguments, message in [
        ([array.T[::2]], "a region must be dense"),
        ([[1, 2]], "a dense array, tensor or buffer"),
        ([bytearray()], "at least 1 byte"),
        ([array.ctypes.data], "an address with nbytes"),
        ([array, 16], "an array or buffer without"),
        ([array.ctypes.data, 0], "at least 1 byte"),
        ([array.ctypes.data, -1], "nbytes"),
        ([0, 16], "NULL"),
        ([np.frombuffer(guard, np.uint8).ctypes.data, 16], "not all readable memory"),
        ([array.ctypes.data, 1 << 36], "not all readable memory"),
    ]:
        with raises(BAD, message):
            node.register_region(None, *arguments)
    with raises(BAD, "device must be"):
        node.register_region(None, array, device="tpu")
