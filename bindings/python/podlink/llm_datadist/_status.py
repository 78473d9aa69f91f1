"""Status codes, the exception that carries one, and the checks of arguments."""

import enum
import operator
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex, TypeVar

from podlink.errors import Code, Error

NONE = 2**64 - 1

_HOST_BASE = 0x5010B000
_T = TypeVar("_T")


class LLMStatusCode(enum.IntEnum):
    LLM_SUCCESS = 0
    LLM_FAILED = 0xFFFFFFFF
    LLM_WAIT_PROCESS_TIMEOUT = _HOST_BASE + 1
    LLM_KV_CACHE_NOT_EXIST = _HOST_BASE + 2
    LLM_REPEAT_REQUEST = _HOST_BASE + 3
    LLM_REQUEST_ALREADY_COMPLETED = _HOST_BASE + 4
    LLM_PARAM_INVALID = _HOST_BASE + 5
    LLM_ENGINE_FINALIZED = _HOST_BASE + 6
    LLM_NOT_YET_LINK = _HOST_BASE + 7
    LLM_ALREADY_LINK = _HOST_BASE + 8
    LLM_LINK_FAILED = _HOST_BASE + 9
    LLM_UNLINK_FAILED = _HOST_BASE + 10
    LLM_NOTIFY_PROMPT_UNLINK_FAILED = _HOST_BASE + 11
    LLM_CLUSTER_NUM_EXCEED_LIMIT = _HOST_BASE + 12
    LLM_PROCESSING_LINK = _HOST_BASE + 13
    LLM_DEVICE_OUT_OF_MEMORY = _HOST_BASE + 14
    LLM_CACHE_KEY_ALREADY_EXIST = _HOST_BASE + 21
    LLM_COPY_CACHE_FAILED = _HOST_BASE + 22
    LLM_CACHE_ID_ALREADY_EXIST = _HOST_BASE + 23
    LLM_EXIST_LINK = _HOST_BASE + 24
    LLM_FEATURE_NOT_ENABLED = _HOST_BASE + 25
    LLM_TIMEOUT = _HOST_BASE + 26
    LLM_LINK_BUSY = _HOST_BASE + 27
    LLM_OUT_OF_MEMORY = _HOST_BASE + 28


def host_status(device_code: int) -> LLMStatusCode:
    """What a script sees for the answer to a packed request."""
    try:
        return LLMStatusCode(device_code and _HOST_BASE + device_code)
    except ValueError:
        return LLMStatusCode.LLM_FAILED


class RegisterMemStatus(enum.Enum):
    """Belongs to cache-manager mode. It is here so that a script's imports work."""

    OK = 0
    PREPARING = 1
    FAILED = 2


class LLMException(Error, RuntimeError):
    """A failure. `status_code` is LLM-DataDist's code, and `code` the nearest of podlink's."""

    def __init__(
        self,
        message: str = "",
        status_code: LLMStatusCode = LLMStatusCode.LLM_FAILED,
        code: int = Code.UNKNOWN,
    ) -> None:
        super().__init__(code, message)
        self.args = (message, status_code, code)
        self.status_code = status_code

    def __str__(self) -> str:
        return f"{self.message} ({self.status_code.name})"


def require(condition: object, message: str) -> None:
    if not condition:
        raise LLMException(message, LLMStatusCode.LLM_PARAM_INVALID, Code.INVALID_ARGUMENT)


def refuse_cache_manager(name: str) -> NoReturn:
    raise LLMException(
        f"{name} belongs to cache-manager mode, which has another wire protocol and is not part of"
        " podlink; use kv_cache_manager with link_clusters, or podlink's Node.register_cache",
        LLMStatusCode.LLM_FEATURE_NOT_ENABLED,
        Code.UNIMPLEMENTED,
    )


def instance(value: _T, name: str, *kinds: type) -> _T:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be a {wanted}, not {type(value).__name__}")
    return value


def number(value: SupportsIndex, name: str, least: int = 0, most: int = NONE) -> int:
    try:
        checked = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= checked <= most:
        raise ValueError(f"{name} is {checked}, but must be from {least} to {most}")
    return checked


def numbers(values: Iterable[Any], name: str, least: int = 0, most: int = NONE) -> list[int]:
    try:
        checked = list(map(operator.index, values))
    except TypeError as error:
        raise TypeError(f"{name} must be a list of integers: {error}") from None
    for extreme in (min(checked), max(checked)) if checked else ():
        number(extreme, f"an item of {name}", least, most)
    return checked


def millis_to_micros(millis: int, name: str) -> int:
    return 1000 * number(millis, name, 1, 2**31 - 1)
