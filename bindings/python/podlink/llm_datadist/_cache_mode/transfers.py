"""Pulls and pushes: finds the peer's cache, and runs a KV transfer of byte ranges."""

import functools
import time
from collections.abc import Callable, Sequence

from podlink._dlpack import NDArray
from podlink._ffi.interrupts import is_interrupt
from podlink.errors import Code, Error
from podlink.llm_datadist._cache_mode.calls import seconds_until
from podlink.llm_datadist._cache_mode.directory import Place
from podlink.llm_datadist._cache_mode.links import Link, Links
from podlink.llm_datadist._cache_mode.ranges import Layers, Shape, byte_ranges
from podlink.llm_datadist._cache_mode.table import Entry, Key, Table, missing
from podlink.llm_datadist._checks import NONE
from podlink.llm_datadist._descriptions import (
    BlocksCacheKey,
    CacheKey,
    CacheKeyByIdAndIndex,
    Geometry,
)
from podlink.llm_datadist._options import Options
from podlink.llm_datadist._push import KEY_AND_VALUE, TransferConfig, TransferWithCacheKeyConfig
from podlink.llm_datadist._status import LLMException, invalid, require

AnyKey = CacheKey | BlocksCacheKey | CacheKeyByIdAndIndex

_REMEMBERED_CACHES = 1024  # of one link


class _Stale(LLMException):
    """The peer has closed what a place names."""


def key_of(key: CacheKey | BlocksCacheKey) -> Key:
    if isinstance(key, BlocksCacheKey):
        return Key("blocks", 0, key.model_id)
    if key.prefix_id != NONE:
        return Key("prefix", key.prefix_id, key.model_id)
    return Key("request", key.req_id, key.model_id)


def check_kind(cache_id: int, is_blocks: bool, wanted: bool, whose: str = "") -> None:
    kinds = ("rows", "blocks")
    if is_blocks != wanted:
        raise invalid(
            f"{whose}cache {cache_id} has {kinds[is_blocks]}, but this needs {kinds[wanted]}"
        )


class Transfers:
    """The local arguments of its methods have been checked."""

    def __init__(self, options: Options, table: Table, links: Links) -> None:
        self.direct, self._seconds = options.direct, options.timeout_us / 1e6
        self._table, self._links = table, links

    def _deadline(self) -> float:
        return time.monotonic() + self._seconds

    def _find(self, link: Link, key: AnyKey, deadline: float, *, recall: bool) -> Place:
        """A place that cannot change is remembered, so that the peer's Python is not needed."""
        by_id = isinstance(key, CacheKeyByIdAndIndex)
        name = key.cache_id if isinstance(key, CacheKeyByIdAndIndex) else key_of(key)
        row = key.batch_index if isinstance(key, CacheKeyByIdAndIndex) else 0
        if not (recall and (place := link.places.get(name))):
            named = {"key": None, "cache_id": name} if by_id else {"key": name, "cache_id": 0}
            place = Place.read(link.look_up(deadline, "find", row=row, **named))
            # By id, another row may have a key that a pull would consume.
            if self.direct if by_id else place.key is None:
                link.places[name] = place
        require(
            place.remote_accessible or not self.direct,
            f"the peer's cache {place.cache_id} is not remote_accessible",
        )
        return place._replace(row=row) if by_id else place

    def _move(
        self,
        link: Link,
        entry: Entry,
        name: str,
        ranges: NDArray,
        tensors: tuple[range, range],
        deadline: float,
        *,
        pull: bool,
    ) -> None:
        """`tensors` has the source's and the destination's."""
        if len(link.peer._remotes) > _REMEMBERED_CACHES:
            link.peer._remotes.clear()
            link.places.clear()
        remote, local = tensors if pull else reversed(tensors)
        try:
            view = self._table.view(link.reach, entry)
            peer, left = link.peer, seconds_until(deadline)
            # Through partial or ** an interrupt could come as these return, and lose the transfer.
            if pull:
                transfer = peer.pull_ranges(
                    name, view, ranges, left, layers=local, remote_layers=remote
                )
            else:
                transfer = peer.push_ranges(
                    view, name, ranges, left, layers=local, remote_layers=remote
                )
            try:
                transfer.wait()
            finally:
                transfer.cancel()  # after an interrupt too, nothing is written any more
        except Error as error:
            if is_interrupt(error):
                raise
            entry.memory()  # says so if the local cache is what has gone
            if error.code in (Code.FAILED_PRECONDITION, Code.NOT_FOUND):
                why = f"the peer has freed its cache or unlinked ({error.message})"
                raise missing(why, _Stale) from None
            raise

    def _with_place(
        self, key: AnyKey, what: str, work: Callable[[Link, Place, float], None]
    ) -> None:
        link, deadline = self._links.to(key.cluster_id), self._deadline()
        with self._links.explaining(link, what):
            for recall in True, False:
                try:
                    work(link, self._find(link, key, deadline, recall=recall), deadline)
                    return
                except LLMException as error:
                    # The key may name another cache by now, and if not, the peer says why.
                    outdated = isinstance(error, _Stale) or error.code == Code.INVALID_ARGUMENT
                    if not (recall and outdated):
                        raise

    def pull(self, key: AnyKey, entry: Entry, row: int, shape: Shape, layers: Layers) -> None:
        def work(link: Link, place: Place, deadline: float) -> None:
            check_kind(place.cache_id, place.blocks, bool(shape.source_blocks.size), "the peer's ")
            tensors = layers.pair(place.geometry, entry.geometry)
            ranges = byte_ranges(shape, place.geometry, place.row, entry.geometry, row)
            self._move(link, entry, place.name, ranges, tensors, deadline, pull=True)
            self._settle(link, place, tensors[0], isinstance(key, CacheKey), deadline)

        layers.tensors("dst", entry.geometry)  # a mistake of this side comes before a missing link
        self._with_place(key, f"pull into cache {entry.id} from", work)

    def _settle(
        self, link: Link, place: Place, tensors: range, by_key: bool, deadline: float
    ) -> None:
        """Ticks tensors off a request key. A row whose key went meanwhile may have been reused."""
        if place.key is None:
            return
        consume = place.key.kind == "request" and not self.direct
        if by_key or consume:
            used = (tensors.start, tensors.stop) if consume else (0, 0)
            stood = link.ask(deadline, "settle", key=place.key, cache_id=place.cache_id, used=used)
            if by_key and not stood:
                raise missing(f"the key for {place.key} was removed during the pull")

    def push(self, key: AnyKey, entry: Entry, row: int, shape: Shape, layers: Layers) -> None:
        def work(link: Link, place: Place, deadline: float) -> None:
            check_kind(
                place.cache_id, place.blocks, bool(shape.destination_blocks.size), "the peer's "
            )
            tensors = layers.pair(entry.geometry, place.geometry)
            ranges = byte_ranges(shape, entry.geometry, row, place.geometry, place.row)
            self._move(link, entry, place.name, ranges, tensors, deadline, pull=False)

        layers.tensors("src", entry.geometry)
        self._with_place(key, f"push cache {entry.id} to", work)

    def sender(
        self,
        config: TransferConfig | TransferWithCacheKeyConfig,
        entry: Entry,
        layers: range,
        shape: Shape,
        block_bytes: int,
    ) -> Callable[[int], None]:
        """Returns a function that pushes one layer. All go to the cache that the first finds."""

        @functools.cache
        def link() -> Link:
            return self._links.to(config.dst_cluster_id)

        @functools.cache
        def targets() -> list[tuple[str, int, NDArray]]:
            """The cache's name, the tensor and the ranges, for each tensor that is sent."""
            if isinstance(config, TransferConfig):
                return self._by_address(link(), config, entry.geometry, shape, block_bytes)
            return self._by_key(link(), config, entry.geometry, shape, block_bytes)

        def send(layer: int) -> None:
            with self._links.explaining(link(), f"push layer {layer} of cache {entry.id} to"):
                deadline, first = self._deadline(), KEY_AND_VALUE * layer
                pair = targets()[KEY_AND_VALUE * layers.index(layer) :][:KEY_AND_VALUE]
                for at, count in _runs(pair):
                    name, tensor, ranges = pair[at]
                    tensors = range(first + at, first + at + count), range(tensor, tensor + count)
                    self._move(link(), entry, name, ranges, tensors, deadline, pull=False)

        return send

    def _by_key(
        self,
        link: Link,
        config: TransferWithCacheKeyConfig,
        source: Geometry,
        shape: Shape,
        block_bytes: int,
    ) -> list[tuple[str, int, NDArray]]:
        place = self._find(link, config.cache_key, self._deadline(), recall=False)
        if shape.destination_blocks.size:
            check_kind(place.cache_id, place.blocks, True, "the peer's ")
            require(
                block_bytes == place.geometry.row_bytes,
                f"a block of the peer's cache has {place.geometry.row_bytes} bytes, not"
                f" {block_bytes}",
            )
        layers = Layers(config.src_layer_range, config.dst_layer_range, KEY_AND_VALUE)
        ranges = byte_ranges(shape, source, config.src_batch_index, place.geometry, place.row)
        return [(place.name, tensor, ranges) for tensor in layers.pair(source, place.geometry)[1]]

    def _by_address(
        self, link: Link, config: TransferConfig, source: Geometry, shape: Shape, block_bytes: int
    ) -> list[tuple[str, int, NDArray]]:
        @functools.cache
        def ranges_at(offset: int, room: int) -> NDArray:
            require(room >= block_bytes, f"an address has {room} bytes left, not {block_bytes}")
            rest = Geometry(1, room // block_bytes, block_bytes, room)
            ranges = byte_ranges(shape, source, config.src_batch_index, rest, 0)
            ranges[:, 1] += offset
            return ranges

        found = link.look_up(self._deadline(), "locate", addresses=config.dst_addrs)
        return [(name, tensor, ranges_at(offset, room)) for name, tensor, offset, room in found]


def _runs(pair: Sequence[tuple[str, int, NDArray]]) -> list[tuple[int, int]]:
    """The first tensor and the count of each transfer. One does if the two lie side by side."""
    (name, tensor, ranges), (next_name, next_tensor, next_ranges) = pair
    together = (name, tensor + 1) == (next_name, next_tensor) and ranges is next_ranges
    return [(0, 2)] if together else [(0, 1), (1, 1)]
