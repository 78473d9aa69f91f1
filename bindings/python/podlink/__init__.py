"""podlink links the processes of an ML job and moves tensors between them."""

from podlink import pod_state
from podlink._batch.shared import share
from podlink._dlpack import Tensor
from podlink._master.callee import Call, current_call
from podlink._master.cancellation import Cancellation
from podlink.batch_types import register_type
from podlink.compilation_cache import CompilationCache
from podlink.dataset_serving import ServedDataset
from podlink.datasets import Dataset
from podlink.errors import Code, Error
from podlink.executor import Device, Devices, Executor, Step
from podlink.feeds import Feed, FinishedFeedWarning, Reader, WorkerLostWarning
from podlink.kv_cache import Cache, CacheEvent, CacheInfo
from podlink.kv_part import Part
from podlink.kv_transfer import Transfer
from podlink.local_master import LocalMaster
from podlink.master import Exposure, Master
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
    "Cache",
    "CacheEvent",
    "CacheInfo",
    "CachingTaskRunner",
    "Call",
    "Cancellation",
    "Code",
    "CompilationCache",
    "Dataset",
    "Device",
    "Devices",
    "Error",
    "Executor",
    "Exposure",
    "Feed",
    "FinishedFeedWarning",
    "FirstComeFirstServedTaskRunner",
    "GetElementResult",
    "LocalMaster",
    "Master",
    "Node",
    "Part",
    "Peer",
    "Pod",
    "Reader",
    "RecentRequestIds",
    "ResponseCache",
    "RoundRobinTaskRunner",
    "ServedDataset",
    "Step",
    "TaskRunner",
    "Tensor",
    "Transfer",
    "WorkerLostWarning",
    "current_call",
    "pod_state",
    "register_type",
    "share",
    "unique_request_id",
]
