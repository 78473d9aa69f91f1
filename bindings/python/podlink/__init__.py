"""podlink links the processes of an ML job and moves tensors between them."""

from podlink import pod_state
from podlink._dlpack import Tensor
from podlink.compilation_cache import CompilationCache
from podlink.errors import Code, Error
from podlink.feeds import Feed, Reader, WorkerLostWarning
from podlink.node import Node, Peer
from podlink.pod import Pod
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
    "CompilationCache",
    "Error",
    "Feed",
    "FirstComeFirstServedTaskRunner",
    "GetElementResult",
    "Node",
    "Peer",
    "Pod",
    "Reader",
    "RecentRequestIds",
    "ResponseCache",
    "RoundRobinTaskRunner",
    "TaskRunner",
    "Tensor",
    "WorkerLostWarning",
    "pod_state",
    "unique_request_id",
]
