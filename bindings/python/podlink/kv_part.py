"""The parts of a KV transfer."""

import dataclasses
from typing import Any

from podlink._kv.arguments import Blocks, Ranges
from podlink.kv_cache import Cache


@dataclasses.dataclass(eq=False)
class Part:
    """What a transfer copies between one local cache and one of the peer: blocks, or byte ranges.

    The attributes that Peer.pull, pull_ranges and pull_held take too are as there.

    Attributes:
        cache, blocks: The local side.
        remote: The name of the peer's cache. For a hold it is the cache's index there, which is
            needed only if the parts go neither by their caches' names nor by their order.
    """

    cache: Cache
    blocks: Blocks = None
    _: dataclasses.KW_ONLY
    remote: str | int | None = None
    remote_blocks: Blocks = None
    select: Blocks = None
    ranges: Ranges = None
    layers: range | None = None
    remote_layers: range | None = None
    local_slice: Any = None
    remote_slice: Any = None
