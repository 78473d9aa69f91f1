"""The default mode of Huawei's llm_datadist package, on host memory.

A script for the original runs after `from podlink import llm_datadist`. As there, times are in
milliseconds, a failure is an LLMException, and a bad argument is a TypeError or a ValueError.
"""

from podlink.llm_datadist._caches import KvCache, Tensor
from podlink.llm_datadist._config import LLMClusterInfo, LLMConfig, LlmConfig, LLMRole
from podlink.llm_datadist._datadist import LLMDataDist
from podlink.llm_datadist._descriptions import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    Placement,
)
from podlink.llm_datadist._manager import KvCacheManager
from podlink.llm_datadist._push import CacheTask, LayerSynchronizer, TransferConfig
from podlink.llm_datadist._status import LLMException, LLMStatusCode, RegisterMemStatus

__all__ = [
    "BlocksCacheKey",
    "CacheDesc",
    "CacheKey",
    "CacheKeyByIdAndIndex",
    "CacheTask",
    "DataType",
    "KvCache",
    "KvCacheManager",
    "LLMClusterInfo",
    "LLMConfig",
    "LLMDataDist",
    "LLMException",
    "LLMRole",
    "LLMStatusCode",
    "LayerSynchronizer",
    "LlmConfig",
    "Placement",
    "RegisterMemStatus",
    "Tensor",
    "TransferConfig",
]
