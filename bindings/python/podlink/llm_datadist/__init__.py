"""Huawei's llm_datadist package, in both of its modes, on host memory.

A script for the original runs after `from podlink import llm_datadist`. As there, times are in
milliseconds, a failure is an LLMException, and a bad argument is a TypeError or a ValueError.
"""

from podlink.llm_datadist._cache_mode.cache import Cache, MemInfo, Memtype
from podlink.llm_datadist._cache_mode.manager import CacheManager
from podlink.llm_datadist._caches import KvCache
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
from podlink.llm_datadist._push import (
    CacheTask,
    LayerSynchronizer,
    TransferConfig,
    TransferWithCacheKeyConfig,
)
from podlink.llm_datadist._status import LLMException, LLMStatusCode, RegisterMemStatus, Status
from podlink.llm_datadist._tensor import Tensor, TensorDesc

__all__ = [
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "CacheKey",
    "CacheKeyByIdAndIndex",
    "CacheManager",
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
    "MemInfo",
    "Memtype",
    "Placement",
    "RegisterMemStatus",
    "Status",
    "Tensor",
    "TensorDesc",
    "TransferConfig",
    "TransferWithCacheKeyConfig",
]
