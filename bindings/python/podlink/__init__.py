"""podlink links the processes of an ML job and moves tensors between them."""

from podlink._dlpack import Tensor
from podlink.errors import Code, Error
from podlink.feeds import Feed, Reader, WorkerLostWarning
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
    "Feed",
    "FirstComeFirstServedTaskRunner",
    "GetElementResult",
    "Node",
    "Peer",
    "Reader",
    "RecentRequestIds",
    "ResponseCache",
    "RoundRobinTaskRunner",
    "TaskRunner",
    "Tensor",
    "WorkerLostWarning",
    "unique_request_id",
]
