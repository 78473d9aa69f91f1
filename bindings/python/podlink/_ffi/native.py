"""Loads libpodlink.so on first use, and declares its functions."""

import ctypes
import functools
import operator
import os
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex, TypeVar

from podlink.errors import Code, Error

HANDLE = ctypes.c_uint64

# The file names of podlink's own frames in a traceback start with this.
PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep


def invalid(message: str) -> Error:
    """The error for a caller's mistake."""
    return Error(Code.INVALID_ARGUMENT, message)


def library_path() -> str:
    """The bundled library, or else the one that PODLINK_LIBRARY names, or else a checkout's."""
    # Importing pathlib would add several milliseconds to `import podlink`.
    package = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    if os.path.exists(bundled := os.path.join(package, "libpodlink.so")):
        return bundled
    checkouts = os.path.normpath(os.path.join(package, "../../../out/libpodlink.so"))
    return os.environ.get("PODLINK_LIBRARY") or checkouts


_T = TypeVar("_T")

# Each of these forgets something that belongs to the loaded library.
_forgetters: list[Callable[[], object]] = []
_copy_path: str | None = None


def per_library(make: Callable[[], _T]) -> Callable[[], _T]:
    """Like functools.cache, for a result that is of no use once switch_to has been called."""
    cached = functools.cache(make)
    _forgetters.append(cached.cache_clear)
    return cached


def switch_to(copy_path: str) -> None:
    """Sends all later calls to a copy of the library. See forking.py."""
    global _copy_path
    _copy_path = copy_path
    while _bound:
        vars(_bound.pop()).pop("bound", None)
    for forget in _forgetters:
        forget()


@per_library
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_copy_path or library_path())
    except OSError as error:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"load the podlink library: {error}; run `make`, or set PODLINK_LIBRARY to the file",
        ) from None


class CError(ctypes.Structure):
    """PodlinkError."""

    _fields_ = [
        ("code", ctypes.c_int32),
        ("type", ctypes.c_char * 124),
        ("message", ctypes.c_char * 3968),
    ]

    def exception(self) -> Error:
        return Error(
            self.code, self.message.decode(errors="replace"), self.type.decode(errors="replace")
        )

    @classmethod
    def describing(cls, exception: BaseException) -> "CError":
        """What a user's exception looks like to the engine, and so to a peer."""
        if isinstance(exception, Error):
            code, name, message = exception.code or Code.UNKNOWN, exception.type, exception.message
        else:
            code, name = Code.UNKNOWN, type(exception).__qualname__
            message = f"{name}: {exception}"
        return cls(code, _fit(name, cls.type.size), _fit(message, cls.message.size))


def _fit(value: str, capacity: int) -> bytes:
    encoded = value.replace("\0", r"\x00").encode(errors="backslashreplace")
    if len(encoded) < capacity:
        return encoded
    return encoded[: capacity - 4].decode(errors="ignore").encode() + b"..."


class Sized(ctypes.Structure):
    """The base of structs that lead with struct_size. Subclasses list the fields after it."""

    _fields_: ClassVar[Any] = [("struct_size", ctypes.c_size_t)]

    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class _Binding:
    """A cached_property without the lock that a forked child could find taken before 3.12."""

    def __get__(self, declaration: "Declaration", owner: object = None) -> Any:
        _bound.add(declaration)
        return vars(declaration).setdefault("bound", declaration.bind())


class Declaration:
    """A C function and its ctypes. Nothing is loaded until it is called."""

    bound = _Binding()

    def __init__(self, name: str, result: Any, *arguments: Any) -> None:
        self.name, self.result, self.arguments = name, result, arguments

    def bind(self) -> Any:
        try:
            return ctypes.CFUNCTYPE(self.result, *self.arguments)((self.name, library()))
        except AttributeError:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{library_path()} has no {self.name}; build it again for this package",
            ) from None

    def __call__(self, *values: Any) -> Any:
        return self.bound(*values)


_bound: set[Declaration] = set()


def raw_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Declares a C function whose result is the caller's to check."""
    return Declaration(name, result, *arguments)


# Error structs are reused. Each call takes its own, because a finalizer may call in mid-call.
_spare_errors: list[CError] = []


def function(name: str, *arguments: Any) -> Callable[..., None]:
    """Declares a C function that returns a PodlinkCode, and raises its failures as Error.

    Leave out the final `PodlinkError *`, here and in calls.
    """
    declared = Declaration(name, ctypes.c_int32, *arguments, ctypes.POINTER(CError))

    def call(*values: Any) -> None:
        try:
            error = _spare_errors.pop()
        except IndexError:
            error = CError()
        try:
            if declared.bound(*values, error):
                raise error.exception()
        finally:
            _spare_errors.append(error)

    return call


def text(value: str, name: str) -> bytes:
    """Checks and encodes a `const char *` argument."""
    if not isinstance(value, str):
        raise invalid(f"{name} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise invalid(f"{name} {value!r} contains a NUL character")
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise invalid(f"{name} {value!r} is not valid text: {error.reason}") from None


def integer(value: SupportsIndex, name: str, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    """Checks an integer argument, which ctypes would cut to size in silence."""
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= number <= most:
        raise invalid(f"{name} is {number}, but must be from {least} to {most}")
    return number
