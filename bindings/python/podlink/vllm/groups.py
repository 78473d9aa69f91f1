"""Which blocks of a request's tables carry its cache, for each kind of vLLM's cache groups."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

from podlink.vllm.config import unsupported
from podlink.vllm.messages import Span

_PAGED = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager)
_STATES = (MambaManager, CircularBufferManager)
_REACHES = ("sliding_window", "attention_chunk_size", "sink_len", "rswa_window")


def is_paged(group: Any) -> bool:
    if not issubclass(group.manager_cls, _PAGED + _STATES):
        raise unsupported(f"the {group.manager_cls.__name__} of layer {group.layer_names[0]}")
    return issubclass(group.manager_cls, _PAGED)


def keeps_every_prefix(group: Any) -> bool:
    """Whether a request can go on from any of its tokens. Windows and states allow only the end."""
    return issubclass(group.manager_cls, FullAttentionManager) and all(
        spec.tokens_per_state == 1 for spec in group.distinct_specs
    )


def describe(group: Any) -> str:
    params = group.manager_config.params
    reaches = [f"{name}={getattr(params, name)}" for name in _REACHES if hasattr(params, name)]
    return " ".join([group.manager_cls.__name__.removesuffix("Manager"), *reaches])


def _positions(group: Any, tokens: int) -> range:
    if issubclass(group.manager_cls, CircularBufferManager):
        return range(min(tokens, 1))
    end = -(-tokens // group.block_size)
    return range(0 if is_paged(group) else max(end - 1, 0), end)


def held_span(group: Any, table: list[int], tokens: int, null: int) -> Span:
    """The blocks that have the first `tokens` tokens, without those that a window has left."""
    positions = _positions(group, tokens)
    blocks = table[positions.start : positions.stop]
    left = len(blocks) - blocks[::-1].index(null) if null in blocks else 0
    return Span(positions.start + left, blocks[left:])


def wanted_span(group: Any, table: Sequence[Any], tokens: int) -> Span:
    """The blocks to load. One with a hash is a prefix hit, which other requests may be reading."""
    positions = _positions(group, tokens)
    entries, blocks = table[positions.start : positions.stop], []
    for block in reversed(entries):
        if block.is_null or block.block_hash is not None:
            break
        blocks.append(block.block_id)
    return Span(positions.start + len(entries) - len(blocks), blocks[::-1])
