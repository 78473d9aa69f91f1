"""The one exception that podlink raises, and its codes."""

import enum


class Code(enum.IntEnum):
    """The canonical status codes of gRPC."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16

    @classmethod
    def _missing_(cls, value: object) -> "Code":
        return cls.UNKNOWN


class Error(Exception):
    """The base of every failure.

    `type` names the exception, such as "ValueError", when the failure was raised by a user's own
    code, in this process or another. Otherwise it is empty.
    """

    def __init__(self, code: int, message: str, type: str = "") -> None:
        super().__init__(Code(code), message, type)
        self.code = Code(code)
        self.message = message
        self.type = type

    def __str__(self) -> str:
        return self.message
