"""A cache of compiled programs, with references and eviction. It needs no node."""

import ctypes
import enum
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from podlink._compiling import (
    CompileLease,
    address_of,
    adopt_views,
    check_not_nested,
    flat_bytes,
    key_bytes,
    run_compiler,
)
from podlink._ffi.blocking import interruptible, micros
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_into, fetch_json, release
from podlink._ffi.native import HANDLE, CError, Sized, function, integer, invalid, text


class FetchTarget(enum.IntEnum):
    """Picks one of a core's programs."""

    MAIN = 1
    SHARDING = 2
    UNSHARDING = 3


class Key(NamedTuple):
    """Names a compilation. A str or bytes can stand for a key that has only a prefix.

    A key with a `fingerprint` has guaranteed constants. It matches the entry with its prefix and
    session or, failing that, its prefix and fingerprint, which is only then computed, perhaps on
    another thread.
    """

    prefix: str | bytes
    session_handle: str | bytes = ""
    fingerprint: Callable[[], str | bytes] | None = None
    debug_string: str = ""


class Program(NamedTuple):
    """From the cache, `data` and `metadata` are read-only memoryviews that outlive the entry."""

    data: Any
    metadata: Any = b""
    may_modify_variables: bool = False


class Core(NamedTuple):
    """The programs of one core, each a Program or just its bytes."""

    main: Any
    sharding: Any = None
    unsharding: Any = None


class Entry(NamedTuple):
    """Describes an entry, with one item in each list for each core."""

    uid: int
    proto_keys: list[str]
    sharding_keys: list[str]  # empty for a core that has no sharding program
    may_modify_variables: list[bool]
    metadata: list[bytes]


_Fingerprint = ctypes.CFUNCTYPE(
    c_int32, c_void_p, POINTER(c_char_p), POINTER(c_size_t), POINTER(CError)
)


class _CKey(Sized):
    _fields_ = [
        ("prefix", c_char_p),
        ("prefix_bytes", c_size_t),
        ("has_guaranteed_const", c_bool),
        ("session_handle", c_char_p),
        ("session_handle_bytes", c_size_t),
        ("guaranteed_const_fingerprint", _Fingerprint),
        ("user_data", c_void_p),
        ("debug_string", c_char_p),
    ]


class _CProgram(Sized):
    _fields_ = [
        ("data", c_void_p),
        ("size", c_size_t),
        ("metadata", c_void_p),
        ("metadata_bytes", c_size_t),
        ("may_modify_variables", c_bool),
        ("is_empty", c_bool),
        ("owner", HANDLE),
    ]

    def take(self) -> Program | None:
        spans = (self.data, self.size), (self.metadata, self.metadata_bytes)
        data, metadata = adopt_views(self.owner, *spans)
        return None if self.is_empty else Program(data, metadata, self.may_modify_variables)


class _CCore(ctypes.Structure):
    _fields_ = [
        ("proto_key", c_void_p),
        ("proto_key_bytes", c_size_t),
        ("metadata", c_void_p),
        ("metadata_bytes", c_size_t),
        ("may_modify_variables", c_bool),
        ("has_sharding", c_bool),
    ]


class _CCoreList(ctypes.Structure):
    _fields_ = [("cores", POINTER(_CCore)), ("count", c_size_t), ("owner", HANDLE)]

    def take(self, uid: int) -> Entry:
        entry = Entry(uid, [], [], [], [])
        try:
            for core in self.cores[: self.count]:
                key = ctypes.string_at(core.proto_key, core.proto_key_bytes)
                entry.proto_keys.append(key.decode(errors="surrogateescape"))
                entry.sharding_keys.append(entry.proto_keys[-1] if core.has_sharding else "")
                entry.may_modify_variables.append(core.may_modify_variables)
                entry.metadata.append(CBytes(core.metadata, core.metadata_bytes).take())
        finally:
            release.bound(self.owner, None)
        return entry


_OUT = POINTER(HANDLE)
_create = function("PodlinkCompilationCacheCreate", c_int64, _OUT)
_disable = function("PodlinkCompilationCacheDisable", HANDLE, c_bool)
_stats = function("PodlinkCompilationCacheStats", HANDLE, POINTER(CBytes))
_make_holder = function("MakePerStepRefHolder", HANDLE, _OUT)
_begin = function("PodlinkCompilationBegin", HANDLE, POINTER(_CKey), c_int64, HANDLE, _OUT, _OUT)
_add_program = function("PodlinkCompilationAddProgram", HANDLE, c_int32, POINTER(_CProgram))
_complete = function("PodlinkCompilationComplete", HANDLE, _OUT)
_fail = function("PodlinkCompilationFail", HANDLE, POINTER(CError))
_keep = function("PodlinkEntryRefKeep", HANDLE, HANDLE, POINTER(c_int64), POINTER(_CCoreList))
_release = function("TpuCompilationCacheRelease", HANDLE, c_int64)
_mark = function("MarkEntryForEviction", HANDLE, c_int64)
_lookup = function("TpuCompilationCacheLookup", HANDLE, c_char_p, c_size_t, _OUT)
_lookup_uid = function("TpuCompilationCacheLookupByUid", HANDLE, c_int64, c_int32, _OUT)
_keys = function("GetKeysFromUid", HANDLE, c_int64, POINTER(_CCoreList))
_get = function("CompilationCacheEntryRefGet", HANDLE, POINTER(_CProgram))
_to_sub_entry = function("ToSubEntryRef", HANDLE, c_int32)


def _int32(value: int, name: str) -> int:
    return integer(value, name, -(2**31), 2**31 - 1)


def _c_key(key: Key) -> _CKey:
    prefix, session = key_bytes(key.prefix, "key"), key_bytes(key.session_handle, "session_handle")
    c_key = _CKey(
        prefix=prefix,
        prefix_bytes=len(prefix),
        session_handle=session,
        session_handle_bytes=len(session),
        debug_string=text(key.debug_string, "debug_string"),
    )
    compute, kept = key.fingerprint, []
    if compute is None:
        return c_key

    def fingerprint(_: object, data: Any, size: Any, error: Any) -> int:
        try:
            kept.append(key_bytes(compute(), "the fingerprint"))
        except BaseException as exception:  # ctypes would print it and carry on
            error[0] = CError.describing(exception)
            return int(error[0].code)
        data[0], size[0] = kept[-1], len(kept[-1])
        return 0

    c_key.has_guaranteed_const = True
    c_key.guaranteed_const_fingerprint = _Fingerprint(fingerprint)
    return c_key


def _add_core(compilation: HANDLE, core: object) -> None:
    programs = core if isinstance(core, Core) else Core(core)
    for target, given in zip(FetchTarget, programs, strict=True):
        if given is None and target != FetchTarget.MAIN:
            continue
        program = given if isinstance(given, Program) else Program(given)
        data = flat_bytes(program.data, "a compiled program")
        metadata = flat_bytes(program.metadata, "a program's metadata")
        c_program = _CProgram(
            data=address_of(data),
            size=len(data),
            metadata=address_of(metadata),
            metadata_bytes=len(metadata),
            may_modify_variables=bool(program.may_modify_variables),
        )
        _add_program(compilation, target, c_program)


class RefHolder(Resource):
    """Collects the references of one step, and drops them when it is closed."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle


class EntryRef(Resource):
    """Pins an entry until it is closed, and points at one program of one core."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def get(self) -> Program | None:
        """The program, without a copy, or None if the core has no such variant."""
        fetch_into(program := _CProgram(), _get, self._handle)
        return program.take()

    def to_sub_entry_ref(self, fetch_target: FetchTarget) -> None:
        """Points at another program of the same core."""
        _to_sub_entry(self._handle, _int32(fetch_target, "fetch_target"))


class CompilationCache(Resource):
    """Holds compiled programs within `max_cache_size` bytes. Any thread may use it.

    The least recently used entries are marked until the others fit, and a marked entry goes with
    its last reference. Closing drops this reference to the cache; holders, services and resource
    managers have their own.
    """

    def __init__(self, max_cache_size: int) -> None:
        self._handle = Handle.create(_create, integer(max_cache_size, "max_cache_size"))

    def compile_if_key_absent(
        self,
        key: Key | str | bytes,
        compile_fn: Callable[[], Any],
        holder: RefHolder | None = None,
        timeout: float | None = None,
    ) -> Entry:
        """Gets the entry of a key. Its first caller runs compile_fn, and the others wait.

        compile_fn returns a list with a Core, a Program or bytes for each core, or just one of
        those. Its exception reaches every waiter as an Error, and is not cached.

        The caller gains a reference: in `holder`, or else a manual one that release() drops.
        """
        if holder is not None and not isinstance(holder, RefHolder):
            raise invalid(f"holder must be a RefHolder or None, not {type(holder).__name__}")
        key = key if isinstance(key, Key) else Key(key)
        uid, cores = c_int64(), _CCoreList()
        entry = self._get_or_compile(key, compile_fn, micros(timeout))
        try:
            _keep(entry, holder._handle if holder else 0, uid, cores)
            entry.close()
            return cores.take(uid.value)
        except BaseException:
            if cores.owner and not holder:  # an interrupt: nobody would drop the reference
                self.release(uid.value)
            release.bound(cores.owner, None)
            entry.close()
            raise

    def _get_or_compile(self, key: Key, compile_fn: Callable[[], Any], timeout_us: int) -> Handle:
        c_key = _c_key(key)
        scope = (self._handle.value, key.prefix, key.fingerprint and key.session_handle)
        check_not_nested(scope, compile_fn)

        def begin(cancel: int) -> Handle | None:
            _begin(self._handle, c_key, timeout_us, cancel, entry := HANDLE(), lease.handle)
            return None if lease.received() else Handle(entry.value)

        def build() -> None:
            result = compile_fn()
            for core in result if type(result) in (list, tuple) else [result]:
                _add_core(lease.handle, core)

        lease = CompileLease()
        try:
            if entry := interruptible(begin):
                return entry
            run_compiler(build, scope, lambda status: _fail(lease.handle, status))
            return Handle.create(_complete, lease.handle)
        finally:
            lease.over = True
            lease.give_up()

    def make_per_step_ref_holder(self) -> RefHolder:
        return RefHolder(Handle.create(_make_holder, self._handle))

    def release(self, uid: int) -> None:
        """Drops one manual reference to an entry."""
        _release(self._handle, integer(uid, "uid"))

    def mark_entry_for_eviction(self, uid: int) -> None:
        """Marks an entry that has no manual references. An unknown uid is no error."""
        _mark(self._handle, integer(uid, "uid"))

    def lookup(self, key: str | bytes | int, proto_index: int = 0) -> EntryRef:
        """Finds a core's main program, by its proto key or by uid and index. This is not use."""
        if isinstance(key, (str, bytes)):
            name = key_bytes(key, "key")
            return EntryRef(Handle.create(_lookup, self._handle, name, len(name)))
        uid, index = integer(key, "uid"), _int32(proto_index, "proto_index")
        return EntryRef(Handle.create(_lookup_uid, self._handle, uid, index))

    def get_keys_from_uid(self, uid: int) -> list[str]:
        """The proto keys of an entry's cores."""
        fetch_into(cores := _CCoreList(), _keys, self._handle, integer(uid, "uid"))
        return cores.take(uid).proto_keys

    def disable_compilation(self, disabled: bool = True) -> None:
        """Makes a miss raise NOT_FOUND, or with False compile again."""
        _disable(self._handle, bool(disabled))

    def stats(self) -> dict[str, Any]:
        """Sizes and counters."""
        return fetch_json(_stats, self._handle)
