"""The questions that two nodes ask each other, as JSON. Their bytes go by KV transfers."""

import json
import time
from collections.abc import Callable
from typing import Any

from podlink._ffi.interrupts import is_interrupt
from podlink.errors import Code, Error
from podlink.llm_datadist._status import LLMException, LLMStatusCode
from podlink.node import Node, Peer

_FUNCTION = "llm_datadist.cache_manager"

_STATUS = {
    Code.DEADLINE_EXCEEDED: LLMStatusCode.LLM_TIMEOUT,
    Code.UNAVAILABLE: LLMStatusCode.LLM_NOT_YET_LINK,
    Code.INVALID_ARGUMENT: LLMStatusCode.LLM_PARAM_INVALID,
    Code.OUT_OF_RANGE: LLMStatusCode.LLM_PARAM_INVALID,
}


class NotServing(LLMException):
    """A node listens for a moment before it answers, and for a moment after."""


def translated(error: Error) -> Error:
    """What a script is to see of an error that was just caught."""
    if isinstance(error, LLMException) or is_interrupt(error):
        return error
    status = _STATUS.get(error.code, LLMStatusCode.LLM_FAILED)
    return LLMException(error.message, status, error.code)


def seconds_until(deadline: float) -> float:
    return max(1e-3, deadline - time.monotonic())


def ask(peer: Peer, deadline: float, question: str, /, **arguments: Any) -> Any:
    """Returns the peer's answer, or raises its refusal."""
    request = json.dumps([question, arguments])
    try:
        reply = peer.call(_FUNCTION, request, timeout=seconds_until(deadline))
    except Error as error:
        if error.code != Code.NOT_FOUND or is_interrupt(error):
            raise
        message = "the peer is starting, is finalizing, or is not in cache-manager mode"
        raise NotServing(message, LLMStatusCode.LLM_NOT_YET_LINK, Code.UNAVAILABLE) from None
    answer, refusal = json.loads(reply)
    if refusal:
        message, status, code = refusal
        raise LLMException(f"the peer answered: {message}", LLMStatusCode(status), code)
    return answer


def answer_on(node: Node, answer: Callable[[str, dict[str, Any]], Any]) -> None:
    """Serves ask until the node is closed."""

    def serve(request: str) -> str:
        try:
            return json.dumps([answer(*json.loads(request)), None])
        except LLMException as error:
            return json.dumps([None, [error.message, error.status_code, error.code]])

    node.expose(_FUNCTION, serve)
