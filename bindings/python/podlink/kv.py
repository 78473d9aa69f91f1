"""The methods of Node and Peer for paged KV caches."""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint16, c_void_p

from podlink._batch.encoding import CTensor
from podlink._dlpack import cuda, dtypes
from podlink._ffi.blocking import interruptible, micros, timed_out, watch
from podlink._ffi.handle import Handle, Resource, owning
from podlink._ffi.interrupts import pop_each
from podlink._ffi.native import HANDLE, Sized, function, integer, invalid, text
from podlink._kv.arguments import (
    Blocks,
    CTransferOptions,
    Ranges,
    block_list,
    block_lists,
    cached_options,
    nonempty,
    range_list,
    transfer_options,
)
from podlink._kv.registered import RegisteredTensors
from podlink.errors import Error
from podlink.kv_cache import Cache, CacheEvent, CacheInfo, CCacheEvent
from podlink.kv_transfer import Transfer, start

_MAX_RANK = 64
_READ_WRITE, _READ_ONLY, _IMMUTABLE = range(3)


class _CacheOptions(Sized):
    _fields_ = [("access", c_int32), ("stream", c_size_t), ("device", c_int32)]


class _CacheInfo(Sized):
    _fields_ = [
        ("tensors", c_size_t),
        ("shape", c_int64 * _MAX_RANK),
        ("rank", c_int32),
        ("dtype", c_uint16),
        ("read_only", c_bool),
    ]


class _HoldOptions(Sized):
    _fields_ = [("peer", HANDLE), ("stream", c_size_t)]


_NEW_CACHE = (POINTER(_CacheOptions), POINTER(HANDLE))
_NEW_TRANSFER = (c_size_t, POINTER(CTransferOptions), POINTER(HANDLE))
_BLOCKING = (c_int64, HANDLE)
_NAMED = (HANDLE, c_char_p)  # a node, and a name or a key

_allocate = function(
    "PodlinkCacheAllocate", *_NAMED, c_size_t, c_uint16, POINTER(c_int64), c_int32, *_NEW_CACHE
)
_register = function("PodlinkCacheRegister", *_NAMED, POINTER(CTensor), c_size_t, *_NEW_CACHE)
_next_event = function("PodlinkCacheNextEvent", HANDLE, *_BLOCKING, POINTER(CCacheEvent))
_wait_for_event = function("PodlinkCacheWaitForEvent", HANDLE, *_BLOCKING)
_remote = function("PodlinkRemoteCacheCreate", HANDLE, *_NAMED, POINTER(HANDLE))
_describe = function("PodlinkRemoteCacheDescribe", HANDLE, *_BLOCKING, POINTER(_CacheInfo))
_pull = function("PodlinkPull", HANDLE, c_void_p, HANDLE, c_void_p, *_NEW_TRANSFER)
_push = function("PodlinkPush", HANDLE, c_void_p, HANDLE, c_void_p, *_NEW_TRANSFER)
_pull_ranges = function("PodlinkPullRanges", HANDLE, HANDLE, c_void_p, *_NEW_TRANSFER)
_push_ranges = function("PodlinkPushRanges", HANDLE, HANDLE, c_void_p, *_NEW_TRANSFER)
_pull_held = function("PodlinkPullHeld", HANDLE, *_NAMED, HANDLE, c_void_p, *_NEW_TRANSFER)
_publish = function(
    "PodlinkHoldPublish", *_NAMED, HANDLE, c_void_p, c_size_t, c_int64, POINTER(_HoldOptions)
)
_withdraw = function("PodlinkHoldWithdraw", *_NAMED, POINTER(c_bool))
_claim = function("PodlinkHoldClaim", HANDLE, *_NAMED, *_BLOCKING, POINTER(c_size_t))
_decline = function("PodlinkHoldDecline", HANDLE, *_NAMED, *_BLOCKING)


def _handle_of(cache: Cache, layers: range | None = None) -> int:
    """Checks a `cache` argument, and that the layers still lie where they were registered."""
    if not isinstance(cache, Cache):
        raise invalid(f"cache must be a podlink.Cache, not a {type(cache).__name__}")
    if (registered := cache._registered) is not None and registered.movable:
        registered.check(cache.name, layers)
    return cache._handle.value  # ctypes takes a number several times faster than a Handle


def _stream_for(registered: RegisteredTensors | None, stream: object) -> int:
    """The handle for a `stream` argument."""
    if stream is not None:
        return cuda.stream_handle(stream)
    return registered.current_stream() if registered is not None and registered.on_gpu else 0


class NodeCaches(Resource):
    """The methods of Node for KV caches."""

    def allocate_cache(
        self,
        name: str | None,
        tensors: int,
        shape: Sequence[int],
        dtype: object,
        *,
        read_only: bool = False,
    ) -> Cache:
        """Makes a cache of zeros, which peers on this host read fastest.

        Args:
            name: What peers call it. With None they reach only blocks that are pushed or held.
            tensors: How many arrays of this shape and dtype it has.
            shape: The first axis counts blocks.
            read_only: Refuse pushes from peers.
        """
        if not isinstance(shape, Iterable):
            raise invalid(f"shape must be a tuple of integers, not {shape!r}")
        sizes = [integer(size, "a size in shape") for size in shape]
        count, axes = integer(tensors, "tensors", 0), (c_int64 * len(sizes))(*sizes)
        arguments = (count, dtypes.parse(dtype), axes, len(axes))
        return self._add_cache(
            _allocate, name, arguments, _CacheOptions(access=bool(read_only)), None
        )

    def register_cache(
        self,
        name: str | None,
        arrays: Iterable[object],
        *,
        read_only: bool = False,
        stream: object = None,
    ) -> Cache:
        """Makes a cache of the caller's own dense arrays or DLPack tensors, with no copy.

        They are all in host memory, or all on one CUDA GPU. If one of them cannot be written to,
        the cache is only a source. Until it is closed, they refuse to be resized or moved to shared
        memory.

        Args:
            stream: For a GPU, as in Peer.pull. This call waits for it, since peers may use the
                cache at once.
        """
        registered = RegisteredTensors(arrays)
        access = (_READ_ONLY if read_only else _READ_WRITE) if registered.writable else _IMMUTABLE
        options = _CacheOptions(
            access=access,
            stream=_stream_for(registered, stream),
            device=cuda.CUDA * registered.on_gpu,
        )
        arguments = (registered.described, len(registered.described))
        return self._add_cache(_register, name, arguments, options, registered)

    def _add_cache(
        self,
        create: Callable[..., None],
        name: str | None,
        arguments: tuple[object, ...],
        options: _CacheOptions,
        registered: RegisteredTensors | None,
    ) -> Cache:
        encoded = None if name is None else text(name, "name")

        def make(_cancellation: int = 0) -> Handle:
            handle = Handle.create(create, self._handle, encoded, *arguments, options)
            handle.kept = registered  # even if the caller has been interrupted meanwhile
            return handle

        # Zeroing a large allocated cache takes seconds, and so may the work on a GPU's stream.
        handle = make() if registered and not registered.on_gpu else interruptible(make)
        try:
            cache = Cache(self, handle, name, registered)
            # The node keeps the cache open. What its handles refer to must not keep the node alive.
            handle.on_close(functools.partial(_forget_cache, weakref.ref(self), handle.value))
            closing = functools.partial(_close_cache, weakref.ref(cache))
            handle.on_close(self._handle.on_close(closing))
            self._caches[handle.value] = cache
        except BaseException:
            handle.close()
            raise
        return cache

    @functools.cached_property
    def _caches(self) -> dict[int, Cache]:
        caches: dict[int, Cache] = vars(self).setdefault("_caches", {})  # threads may race here
        return caches

    def hold(
        self,
        key: str,
        cache: Cache,
        blocks: Blocks,
        lease: float = 30.0,
        *,
        peer: "PeerCaches | None" = None,
        stream: object = None,
    ) -> None:
        """Publishes blocks under a key, for Peer.pull_held.

        Leave them unchanged until the one "released" event for the key. A `peer` counts as having
        claimed the hold. For a cache on a GPU, peers wait for `stream`, which is as in Peer.pull.
        """
        if peer is not None and not isinstance(peer, PeerCaches):
            raise invalid(f"peer must come from Node.link, not be a {type(peer).__name__}")
        lease_us = micros(lease, "lease")
        if lease_us <= 0:
            raise invalid(f"lease must be finite and above 0, not {lease!r}")
        arguments = (_handle_of(cache), *block_list(blocks, "blocks"))
        options = _HoldOptions(
            peer=0 if peer is None else peer._handle.value,
            stream=_stream_for(cache._registered, stream),
        )
        _publish(self._handle, nonempty(key, "key"), *arguments, lease_us, options)

    def withdraw(self, key: str) -> bool:
        """Ends a hold of this node early, and returns whether it still stood."""
        stood = c_bool()
        _withdraw(self._handle, text(key, "key"), stood)
        return stood.value

    def next_cache_event(self, timeout: float | None = None) -> CacheEvent | None:
        """The next tag from a peer or end of a hold, or None if none comes in time."""
        # Events that interrupted calls had taken, each with its owner.
        unclaimed: deque[tuple[CCacheEvent, object]]
        unclaimed = vars(self).setdefault("_cache_events", deque())
        event = CCacheEvent()
        fresh = taken = (event, owning(event))
        try:
            for taken in pop_each(unclaimed):
                kept: CCacheEvent = taken[0]
                if kept.owner:
                    return kept.read()
            taken = fresh
            return event.read() if self._take_event(event, timeout) else None
        except BaseException:
            unclaimed.appendleft(taken)
            raise

    def _take_event(self, event: CCacheEvent, timeout: float | None) -> bool:
        def attempt(timeout_us: int, cancel: int) -> bool:
            try:
                if cancel:  # a proxy thread must take no event, as its caller may be gone
                    _wait_for_event(self._handle, timeout_us, cancel)
                else:
                    _next_event(self._handle, timeout_us, 0, event)
            except Error as error:
                if not timed_out(error):
                    raise
                return False
            return True

        left, began = timeout, time.monotonic()
        while watch(attempt, left) and not event.owner:
            left = timeout and max(0.0, timeout - (time.monotonic() - began))
        return bool(event.owner)


def _forget_cache(node: "weakref.ref[NodeCaches]", handle: int) -> None:
    if (alive := node()) is not None:
        alive._caches.pop(handle, None)


def _close_cache(cache: "weakref.ref[Cache]") -> None:
    if (alive := cache()) is not None:
        alive._close()


class PeerCaches(Resource):
    """The methods of Peer for KV caches."""

    _node: NodeCaches

    @functools.cached_property
    def _remotes(self) -> dict[str, Handle]:
        remotes: dict[str, Handle] = vars(self).setdefault("_remotes", {})
        return remotes

    def close(self) -> None:
        """Releases the object. Closing again does nothing."""
        super().close()
        self._remotes.clear()

    def _new_remote(self, name: str) -> Handle:
        return Handle.create(_remote, self._node._handle, self._handle, text(name, "name"))

    def _remote(self, name: str) -> Handle:
        if isinstance(name, str) and (remote := self._remotes.get(name)) is not None:
            return remote
        return self._remotes.setdefault(name, self._new_remote(name))

    def open_cache(self, name: str, timeout: float | None = 3.0) -> CacheInfo:
        """Binds `name` to the cache that has it now, and describes that.

        The first transfer does this by itself. If that cache is later closed, or the peer
        restarts, transfers fail as stale until this is called.
        """
        remote, info, timeout_us = self._new_remote(name), _CacheInfo(), micros(timeout)
        interruptible(lambda cancel: _describe(remote, timeout_us, cancel, info))
        self._remotes[name] = remote
        shape = tuple(info.shape[: info.rank])
        return CacheInfo(info.tensors, shape, dtypes.name_of(info.dtype), info.read_only)

    def pull(
        self,
        name: str,
        remote_blocks: Blocks,
        cache: Cache,
        local_blocks: Blocks,
        timeout: float | None = 10.0,
        *,
        layers: range | None = None,
        remote_layers: range | None = None,
        tag: str | None = None,
        stream: object = None,
    ) -> Transfer:
        """Starts copying blocks of the peer's cache `name` into `cache`, and returns at once.

        What does not match is refused before a byte moves: here, or by the transfer where that
        needs the peer's answer.

        Args:
            timeout: Cancels the transfer.
            layers: The tensors to copy. The default is all.
            remote_layers: The peer's tensors, if they are others. The caches may then differ in
                their number of tensors.
            tag: Reaches the peer as one event once all bytes have arrived.
            stream: For a cache on a GPU. The transfer starts after the work that is now on this
                CUDA stream, by default the current one of PyTorch or CuPy. -1 waits for none.
        """
        destination, after = _handle_of(cache, layers), _stream_for(cache._registered, stream)
        options = cached_options(timeout, after, layers, remote_layers, tag)
        remote, local, count = block_lists(remote_blocks, local_blocks)
        return start(_pull, self._remote(name).value, remote, destination, local, count, options)

    def push(
        self,
        cache: Cache,
        local_blocks: Blocks,
        name: str,
        remote_blocks: Blocks,
        timeout: float | None = 10.0,
        *,
        layers: range | None = None,
        remote_layers: range | None = None,
        tag: str | None = None,
        stream: object = None,
    ) -> Transfer:
        """pull() the other way. The local blocks must not change until the transfer has ended."""
        source, after = _handle_of(cache, layers), _stream_for(cache._registered, stream)
        options = cached_options(timeout, after, layers, remote_layers, tag)
        remote, local, count = block_lists(remote_blocks, local_blocks)
        return start(_push, source, local, self._remote(name).value, remote, count, options)

    def pull_ranges(
        self,
        name: str,
        cache: Cache,
        ranges: Ranges,
        timeout: float | None = 10.0,
        *,
        layers: range | None = None,
        remote_layers: range | None = None,
        tag: str | None = None,
        stream: object = None,
    ) -> Transfer:
        """pull() for bytes in place of blocks. The caches may differ in dtype and shape.

        Each row of `ranges` is (source offset, destination offset, bytes), and applies to each
        tensor. No two may write to the same byte.
        """
        destination, after = _handle_of(cache, layers), _stream_for(cache._registered, stream)
        options = cached_options(timeout, after, layers, remote_layers, tag)
        listed, count = range_list(ranges)  # after a call with *, an interrupt loses the transfer
        return start(_pull_ranges, self._remote(name), destination, listed, count, options)

    def push_ranges(
        self,
        cache: Cache,
        name: str,
        ranges: Ranges,
        timeout: float | None = 10.0,
        *,
        layers: range | None = None,
        remote_layers: range | None = None,
        tag: str | None = None,
        stream: object = None,
    ) -> Transfer:
        """pull_ranges() the other way. The local bytes must not change until it has ended."""
        source, after = _handle_of(cache, layers), _stream_for(cache._registered, stream)
        options = cached_options(timeout, after, layers, remote_layers, tag)
        listed, count = range_list(ranges)
        return start(_push_ranges, source, self._remote(name), listed, count, options)

    def pull_held(
        self,
        key: str,
        cache: Cache,
        local_blocks: Blocks,
        timeout: float | None = 10.0,
        *,
        layers: range | None = None,
        remote_layers: range | None = None,
        tag: str | None = None,
        keep: bool = False,
        stream: object = None,
    ) -> Transfer:
        """pull() for the blocks that the peer holds under a key.

        It succeeds only if the hold stood until the last byte was read, and then ends the hold,
        unless it is to `keep` it. A hold that has ended gives ABORTED and the reason.

        Unless it keeps the hold, it first waits for this node's earlier pulls of it. If one of
        those fails and has layers that this one lacks, it gives ABORTED and keeps the hold.
        """
        destination, after = _handle_of(cache, layers), _stream_for(cache._registered, stream)
        options = transfer_options(timeout, after, layers, remote_layers, tag, keep)
        local, count = block_list(local_blocks, "local_blocks")
        node, peer, name = self._node._handle, self._handle, text(key, "key")
        return start(_pull_held, node, peer, name, destination, local, count, options)

    def claim(self, key: str, timeout: float | None = 3.0) -> int:
        """The number of blocks in a hold of the peer, which now also ends if this node dies."""
        arguments = (self._node._handle, self._handle, text(key, "key"), micros(timeout))
        count = c_size_t()
        interruptible(lambda cancel: _claim(*arguments, cancel, count))
        return count.value

    def decline(self, key: str, timeout: float | None = 3.0) -> None:
        """Ends a hold of the peer, once this node's earlier pulls of it have ended."""
        arguments = (self._node._handle, self._handle, text(key, "key"), micros(timeout))
        interruptible(lambda cancel: _decline(*arguments, cancel))
