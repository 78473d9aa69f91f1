"""podlink links the processes of an ML job and moves tensors between them."""

from podlink._dlpack import Tensor
from podlink.errors import Code, Error
from podlink.node import Node, Peer
from podlink.response_cache import RecentRequestIds, ResponseCache, unique_request_id
from podlink.task_runners import (
    CachingTaskRunner,
    FirstComeFirstServedTaskRunner,
    GetElementResult,
    RoundRobinTaskRunner,
    TaskRunner,
)

__version__ = "0.1.0"

__all__ = [
    "CachingTaskRunner",
    "Code",
    "Error",
    "FirstComeFirstServedTaskRunner",
    "GetElementResult",
    "Node",
    "Peer",
    "RecentRequestIds",
    "ResponseCache",
    "RoundRobinTaskRunner",
    "TaskRunner",
    "Tensor",
    "unique_request_id",
]
