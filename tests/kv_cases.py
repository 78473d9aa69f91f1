"""Seeded KV transfers between random layouts, and NumPy's account of what each must do.

All the caches of one side are views of one buffer of random bytes, which is compared whole. So a
byte that lands in padding, in another block or in another cache is found too.
"""

import dataclasses
import itertools
import math

import numpy as np
from helpers import TIMEOUT, raises

import podlink
from podlink import Code, Part

# The order in memory of layers, blocks, heads, tokens and content.
VLLM_LAYOUTS = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]
WAYS = ["pull", "push", "pull_held"]
_NAMES = itertools.count()


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a cache lies in a buffer. The first axis counts its tensors."""

    dtype: str
    shape: tuple
    strides: tuple
    offset: int = 0

    def view(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)

    def end(self):
        reach = sum(max(0, (n - 1) * s) for n, s in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + np.dtype(self.dtype).itemsize

    def moved(self, distance):
        return dataclasses.replace(self, offset=self.offset + distance)


def ordered(dtype, shape, order=None, gap=lambda axis, size: 0, flipped=()):
    """A layout with the axes in that order, the widest first. gap() gives the unused bytes."""
    strides, size, offset = [0] * len(shape), np.dtype(dtype).itemsize, 0
    for axis in reversed(range(len(shape)) if order is None else order):
        stride = size + gap(axis, size)
        strides[axis] = -stride if axis in flipped else stride
        offset += (shape[axis] - 1) * stride * (axis in flipped)
        size += (shape[axis] - 1) * stride
    return Layout(dtype, tuple(shape), tuple(strides), offset)


def vllm_layout(letters, shape, padding=0):
    """`padding` follows each index of the narrower of the axes of layers and blocks."""
    order = ["LBHNC".index(letter) for letter in letters]
    page = max(0, 1, key=order.index)
    return ordered("uint16", shape, order, lambda axis, _: padding * (axis == page))


def random_layout(random, dtype, shape):
    """Any order of the axes, with padding, steps and negative strides."""
    item, order = np.dtype(dtype).itemsize, list(range(len(shape)))
    # Often the last axes stay as they are, which makes runs that are longer than an item.
    loose = random.randint(0, len(shape))
    order[:loose] = random.sample(order[:loose], loose)
    stepped = random.randint(0, 2 * len(shape))

    def gap(axis, size):
        return (axis < loose) * (size if axis == stepped else random.choice([0, 0, item, 5 * item]))

    return ordered(dtype, shape, order, gap, [a for a in range(loose) if random.random() < 0.2])


def _packed(random, layouts):
    """One after another, at any alignment."""
    placed, end = [], 0
    for layout in layouts:
        placed.append(layout.moved(end + random.choice([0, 0, 8, 3])))
        end = placed[-1].end()
    return placed


def _overlaid(random, kinds):
    """Groups that share their pages, as a hybrid model's do."""
    blocks = [random_layout(random, dtype, shape[2:]) for dtype, shape in kinds]
    page = -(-max(block.end() for block in blocks) // 8) * 8 + random.choice([0, 64])
    layers, count = (max(shape[axis] for _, shape in kinds) for axis in (0, 1))
    outer = random.choice([(count * page, page), (page, layers * page)])
    return [
        Layout(dtype, shape, outer + block.strides, block.offset)
        for (dtype, shape), block in zip(kinds, blocks, strict=True)
    ]


@dataclasses.dataclass
class Memory:
    """The caches of one side. If they are `allocated`, the buffer only shows what they hold."""

    seed: int
    layouts: list
    allocated: bool = False

    def buffer(self):
        size = max(layout.end() for layout in self.layouts) + 64
        words = np.random.default_rng(self.seed).bit_generator.random_raw(-(-size // 8))
        return words.view(np.uint8)


def _random_memory(random, kinds):
    style, seed = random.choice(["allocated", "overlaid", "apart", "apart"]), random.getrandbits(32)
    if style == "overlaid":
        return Memory(seed, _overlaid(random, kinds))
    make = ordered if style == "allocated" else lambda *kind: random_layout(random, *kind)
    return Memory(seed, _packed(random, [make(*kind) for kind in kinds]), style == "allocated")


@dataclasses.dataclass
class Pick:
    """What a part takes of one cache."""

    blocks: list
    layers: range | None = None
    slice: tuple | None = None

    def items(self, layout, buffer):
        """A view with all the blocks."""
        layers = self.layers or range(layout.shape[0])
        index = (slice(layers.start, layers.stop), slice(None), *(self.slice or ()))
        return layout.view(buffer)[index]


@dataclasses.dataclass
class Move:
    """One part, between the caches at one index of the two sides."""

    cache: int
    source: Pick
    destination: Pick
    select: list | None = None  # the source's blocks, as positions in the held list


@dataclasses.dataclass
class Case:
    source: Memory
    destination: Memory
    moves: list
    held: list  # the blocks of each cache in a hold
    clash: Move | None = None  # writes to a byte that one of the moves writes to

    def apply(self, source, destination):
        for move in self.moves:
            read = move.source.items(self.source.layouts[move.cache], source)
            written = move.destination.items(self.destination.layouts[move.cache], destination)
            written[:, move.destination.blocks] = read[:, move.source.blocks]


def _spelt(random, start, count, step, size):
    """One of the ways to write a slice."""
    last = start + (count - 1) * step
    stop = last + random.randint(1, abs(step)) * (1 if step > 0 else -1)

    def bound(index, usual, beyond):
        if index == usual or not 0 <= index < size:
            return random.choice([None, beyond])
        return random.choice([index, index - size])

    first, end = (-size - 7, size + 7)[:: 1 if step > 0 else -1]
    start, stop = bound(start, 0 if step > 0 else size - 1, first), bound(stop, None, end)
    return slice(start, stop, None if step == 1 else step)


def _random_slice(random, shape, counts):
    """Keeps `counts[axis]` indexes of some axes, and drops the others."""
    axes = []
    for axis, size in enumerate(shape):
        if (count := counts.get(axis)) is None:
            axes.append(random.randrange(-size, size))
            continue
        widest = (size - 1) // (count - 1) if count > 1 else size + 2
        step = random.choice([1, random.randint(1, widest)])
        start = random.randint(0, size - 1 - (count - 1) * step)
        if random.random() < 0.2:
            start, step = start + (count - 1) * step, -step
        axes.append(_spelt(random, start, count, step, size))
    start = end = random.randint(0, len(axes))
    while end < len(axes) and range(shape[end])[axes[end]] == range(shape[end]):
        end += 1
    axes[start:end] = [...] * (end < len(axes) or random.random() < 0.5)
    return tuple(axes)


def _random_slices(random, *shapes, least=0.0):
    """Slices that give both blocks one shape, with at least that share of each axis."""
    if shapes[0] == shapes[1] and random.random() < 0.6:
        return None, None
    most = min(map(len, shapes))
    kept = most if least else random.choice([most, random.randint(0, most)])
    axes = [sorted(random.sample(range(len(shape)), kept)) for shape in shapes]
    sizes = [min(shapes[0][a], shapes[1][b]) for a, b in zip(*axes, strict=True)]
    counts = [random.choice([n, random.randint(max(1, math.ceil(least * n)), n)]) for n in sizes]
    return [
        _random_slice(random, shape, dict(zip(its, counts, strict=True)))
        for shape, its in zip(shapes, axes, strict=True)
    ]


def _random_layers(random, source, destination):
    if source == destination and random.random() < 0.6:
        return None, None
    count = random.randint(1, min(source, destination))
    firsts = (random.randint(0, depth - count) for depth in (source, destination))
    return [range(first, first + count) for first in firsts]


def _some_blocks(random, total, count):
    """Runs of adjacent blocks among scattered ones."""
    cuts = [0, *sorted(random.choices(range(total), k=random.randint(0, total))), total]
    runs = [range(*ends) for ends in itertools.pairwise(cuts)]
    return list(itertools.chain(*random.sample(runs, len(runs))))[:count]


def _random_move(random, case, cache):
    source, destination = (side.layouts[cache].shape for side in (case.source, case.destination))
    held = case.held[cache]
    select = random.choices(range(len(held)), k=random.randint(0, min(len(held), destination[1])))
    if len(held) <= destination[1] and random.random() < 0.4:
        select = None
    read = held if select is None else [held[position] for position in select]
    blocks = read, _some_blocks(random, destination[1], len(read))
    layers = _random_layers(random, source[0], destination[0])
    slices = _random_slices(random, source[2:], destination[2:])
    return Move(cache, *map(Pick, blocks, layers, slices), select)


def _random_kind(random):
    """A cache's dtype and shape on each side."""
    dtype = random.choice(["uint8", "uint16", "uint32", "uint64"])

    def block():
        return [random.choice([1, 2, 3, 4, 7, 16]) for _ in range(random.choice([0, 1, 2, 3, 3]))]

    first = (random.randint(1, 4), random.randint(1, 12), *block())
    layers = random.choice([first[0], random.randint(1, 4)])
    second = (layers, random.randint(1, 12), *random.choice([first[2:], block()]))
    return (dtype, first), (dtype, second)


def small_case(random):
    """One to three caches on each side, and up to six parts."""
    kinds = [_random_kind(random) for _ in range(random.choice([1, 1, 2, 3]))]
    source, destination = (_random_memory(random, side) for side in zip(*kinds, strict=True))
    held = [_some_blocks(random, shape[1], random.randint(1, shape[1])) for (_, shape), _ in kinds]
    case = Case(source, destination, [], held)
    written = np.zeros((len(kinds), len(destination.buffer())), np.uint8)
    for _ in range(random.choice([1, 3, 6])):
        move = _random_move(random, case, random.randrange(len(kinds)))
        layout, pick, mine = destination.layouts[move.cache], move.destination, written[0] * 0
        pick.items(layout, mine)[:, pick.blocks] = np.iinfo(layout.dtype).max
        shared = (written & mine).any(axis=1)
        if shared[move.cache]:
            case.clash = move
        elif not shared.any():  # caches that overlay one buffer are the caller's to keep apart
            written[move.cache] |= mine
            case.moves.append(move)
    return case


def large_case(random, megabytes):
    """One part of at least that size, in which nothing is a power of two."""
    dtype, block = "uint64", (3, 13, random.choice([67, 521]))
    slices = _random_slices(random, block, block, least=0.8)
    items = np.empty(block)[slices[0] or ()].size
    count = math.ceil(megabytes * 2**20 / (3 * items * np.dtype(dtype).itemsize))
    kinds = [(dtype, (3, count + 2, *block))]
    source, destination = (_random_memory(random, kinds) for _ in range(2))
    blocks = [_some_blocks(random, count + 2, count) for _ in range(2)]
    move = Move(0, *map(Pick, blocks, (None, None), slices))
    return Case(source, destination, [move], blocks[:1])


def vllm_case(random, source, destination, blocks=6, tokens=4, content=8):
    """Half of the heads of a wide rank, whose blocks are twice as long as the narrow rank's."""
    wide, narrow = (3, blocks, 4, 2 * tokens, content), (3, 2 * blocks, 2, tokens, content)
    sides = [
        Memory(random.getrandbits(32), [vllm_layout(letters, shape, random.choice([0, 48]))])
        for letters, shape in ((source, wide), (destination, narrow))
    ]
    held, heads = _some_blocks(random, blocks, blocks - 1), random.choice([np.s_[:2], np.s_[2:]])
    room, halves = _some_blocks(random, 2 * blocks, 2 * len(held)), (np.s_[:tokens], np.s_[tokens:])
    moves = [
        Move(0, Pick(held, None, (heads, half)), Pick(room[index::2]))
        for index, half in enumerate(halves)
    ]
    return Case(*sides, moves, [held])


class End:
    """A node and its caches, which a test keeps in its own process or in another."""

    def __init__(self, **options):
        self.node = podlink.Node(peer_timeout=TIMEOUT, **options)
        self.caches = []

    def call(self, method, *arguments):
        """As Process has it."""
        return getattr(self, method)(*arguments)

    def address(self):
        return self.node.address

    def link(self, address):
        self.peer = self.node.link(address, TIMEOUT)
        return self.peer.fabric

    def load(self, memory):
        while self.caches:
            self.caches.pop().close()
        self.memory, self.buffer = memory, memory.buffer()

    def add_caches(self, memory, names):
        self.load(memory)
        for name, layout in zip(names, memory.layouts, strict=True):
            self.caches.append(self.make_cache(name, layout))

    def make_cache(self, name, layout):
        view = layout.view(self.buffer)
        if not self.memory.allocated:
            return self.node.register_cache(name, list(view))
        cache = self.node.allocate_cache(name, len(view), view.shape[1:], layout.dtype)
        for tensor, content in zip(cache.tensors, view, strict=True):
            tensor[...] = content
        return cache

    def add_regions(self, memory, names):
        self.load(memory)
        for name, layout in zip(names, memory.layouts, strict=True):
            self.caches.append(self.make_region(name, layout))

    def make_region(self, name, layout):
        view = layout.view(self.buffer)
        by_address = (view.ctypes.data, view.nbytes)
        return self.node.register_region(name, *(by_address if layout.offset % 2 else [view]))

    def hold(self, key, held):
        self.node.hold(key, dict(zip(self.caches, held, strict=True)), lease=10 * TIMEOUT)

    def event(self):
        event = self.node.next_cache_event(TIMEOUT)
        return event.key, event.reason

    def contents(self):
        if self.memory.allocated:
            for cache, layout in zip(self.caches, self.memory.layouts, strict=True):
                layout.view(self.buffer)[...] = cache.tensors
        return self.buffer

    def close(self):
        self.node.close()


def _part(near, way, names, move):
    local, remote = (move.source, move.destination)[:: 1 if way == "push" else -1]
    part = Part(near.caches[move.cache], local.blocks, layers=local.layers)
    part.remote_layers, part.local_slice, part.remote_slice = (
        remote.layers,
        local.slice,
        remote.slice,
    )
    if way == "pull_held":
        part.remote, part.select = move.cache, move.select
    else:
        part.remote, part.remote_blocks = names[move.cache], remote.blocks
    return part


def _start(near, way, key, parts):
    """One part goes through the calls that take it as arguments, where they can."""
    peer, part = near.peer, parts[0]
    if len(parts) > 1 or len(near.caches) > 1:
        if way == "pull_held":
            return peer.pull_held(key, parts, timeout=TIMEOUT)
        return getattr(peer, f"{way}_parts")(parts, TIMEOUT)
    fields = ("layers", "remote_layers", "local_slice", "remote_slice")
    options = {field: getattr(part, field) for field in fields}
    local, remote = (part.cache, part.blocks), (part.remote, part.remote_blocks)
    if way == "pull_held":
        return peer.pull_held(key, *local, TIMEOUT, select=part.select, **options)
    if way == "pull":
        return peer.pull(*remote, *local, TIMEOUT, **options)
    return peer.push(*local, *remote, TIMEOUT, **options)


def _fill(near, far, way, method, source, destination):
    """Returns the ends as source and destination, and the names of the far one's caches."""
    ends = (near, far) if way == "push" else (far, near)
    names = [f"cache {next(_NAMES)}" for _ in source.layouts]
    if way == "pull_held" and source.seed % 2:
        names = [None] * len(names)
    for end, memory in zip(ends, (source, destination), strict=True):
        end.call(method, memory, names if end is far else [None] * len(names))
    return ends, names


def _compare(ends, buffers, what):
    for role, end, want in zip(("source", "destination"), ends, buffers, strict=True):
        wrong = np.flatnonzero(end.call("contents") != want)
        assert not len(wrong), f"{len(wrong)} bytes of the {role} differ, from {wrong[0]}: {what}"


def check(near, far, way, case):
    """Runs a case, which the near end starts."""
    ends, names = _fill(near, far, way, "add_caches", case.source, case.destination)
    buffers, key = (case.source.buffer(), case.destination.buffer()), f"key {next(_NAMES)}"
    parts = [_part(near, way, names, move) for move in case.moves]
    if way == "pull_held":
        far.call("hold", key, case.held)
    if case.clash:
        with raises(Code.INVALID_ARGUMENT, "both write to the same items"):
            _start(near, way, key, [*parts, _part(near, way, names, case.clash)]).wait()
        _compare(ends, buffers, case)
    _start(near, way, key, parts).wait()
    case.apply(*buffers)
    _compare(ends, buffers, case)
    if way == "pull_held":
        assert far.call("event") == (key, "pulled")


def check_ranges(near, far, way, random, size):
    """Byte ranges between several regions of `size` or fewer bytes. Those of the source overlap."""

    def regions():
        return [ordered("uint8", [random.randint(size // 2, size)]) for _ in range(3)]

    source = Memory(random.getrandbits(32), [r.moved(random.randrange(size)) for r in regions()])
    destination = Memory(random.getrandbits(32), _packed(random, regions()))
    ends, names = _fill(near, far, way, "add_regions", source, destination)
    buffers, rows = (source.buffer(), destination.buffer()), {}
    for to, layout in enumerate(destination.layouts):
        written = layout.view(buffers[1])
        cuts = random.choices(range(len(written) + 1), k=random.choice([2, 8, 300]))
        for start, end in itertools.pairwise(sorted(cuts)):
            read = source.layouts[origin := random.randrange(3)].view(buffers[0])
            count = min(random.choice([end - start, (end - start) // 2]), len(read))
            at = random.randint(0, len(read) - count)
            written[start : start + count] = read[at : at + count]
            rows.setdefault((origin, to), []).append((at, start, count))
    parts = []
    for pair, ranges in rows.items():
        local, remote = pair[:: 1 if way == "push" else -1]
        random.shuffle(ranges)
        parts.append(Part(near.caches[local], remote=names[remote], ranges=ranges))
    getattr(near.peer, f"{way}_parts")(parts, TIMEOUT).wait()
    _compare(ends, buffers, rows)
