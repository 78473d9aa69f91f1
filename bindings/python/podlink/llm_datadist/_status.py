"""Status codes, and the exception that carries one."""

import enum
import operator

from podlink.errors import Code, Error

_HOST_BASE = 0x5010B000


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
    LLM_PREFIX_ALREADY_EXIST = _HOST_BASE + 15
    LLM_PREFIX_NOT_EXIST = _HOST_BASE + 16
    LLM_SEQ_LENOVERLIMIT = _HOST_BASE + 17
    LLM_NO_FREE_BLOCK = _HOST_BASE + 18
    LLM_BLOCKS_OUT_OF_MEMORY = _HOST_BASE + 19
    LLM_CACHE_KEY_ALREADY_EXIST = _HOST_BASE + 21
    LLM_COPY_CACHE_FAILED = _HOST_BASE + 22
    LLM_CACHE_ID_ALREADY_EXIST = _HOST_BASE + 23
    LLM_EXIST_LINK = _HOST_BASE + 24
    LLM_FEATURE_NOT_ENABLED = _HOST_BASE + 25
    LLM_TIMEOUT = _HOST_BASE + 26
    LLM_LINK_BUSY = _HOST_BASE + 27
    LLM_OUT_OF_MEMORY = _HOST_BASE + 28
    LLM_DEVICE_MEM_ERROR = 507053
    LLM_SUSPECT_REMOTE_ERROR = 507057
    LLM_UNKNOWN_ERROR = -1


Results = tuple[LLMStatusCode, list[LLMStatusCode]]  # of a call, and of each of its clusters


class Status:
    """A code as an object. A number that is no LLMStatusCode becomes LLM_UNKNOWN_ERROR."""

    def __init__(self, status: int) -> None:
        try:
            self._code = LLMStatusCode(operator.index(status))
        except ValueError:
            self._code = LLMStatusCode.LLM_UNKNOWN_ERROR

    @property
    def status_code(self) -> LLMStatusCode:
        return self._code

    def is_ok(self) -> bool:
        return self._code == LLMStatusCode.LLM_SUCCESS

    def __repr__(self) -> str:
        return f"Status({self._code.name})"


def host_status(device_code: int) -> LLMStatusCode:
    """What a script sees for the answer to a packed request."""
    try:
        return LLMStatusCode(device_code and _HOST_BASE + device_code)
    except ValueError:
        return LLMStatusCode.LLM_FAILED


class RegisterMemStatus(enum.Enum):
    """How far LLMDataDist.link has got."""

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


class BadValue(LLMException, ValueError):
    """A number out of range. The original raises one or the other, and so this is both."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise invalid(message)


def invalid(message: str, kind: type[LLMException] = LLMException) -> LLMException:
    return kind(message, LLMStatusCode.LLM_PARAM_INVALID, Code.INVALID_ARGUMENT)


def finalized(message: str = "this LLMDataDist is finalized") -> LLMException:
    return LLMException(message, LLMStatusCode.LLM_ENGINE_FINALIZED, Code.FAILED_PRECONDITION)


def not_enabled(message: str) -> LLMException:
    return LLMException(message, LLMStatusCode.LLM_FEATURE_NOT_ENABLED, Code.FAILED_PRECONDITION)
