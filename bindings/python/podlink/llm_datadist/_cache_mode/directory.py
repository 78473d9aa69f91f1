"""What a node tells its peers about its caches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from podlink.llm_datadist._cache_mode.table import Key, Reach, Table
from podlink.llm_datadist._descriptions import Geometry


class Place(NamedTuple):
    """A cache of a peer, as a link reaches it."""

    name: str
    cache_id: int
    geometry: Geometry
    blocks: bool
    remote_accessible: bool
    row: int
    key: Key | None  # of that row, if the key can be removed while the cache stays

    @classmethod
    def read(cls, answer: list[Any]) -> "Place":
        place = cls(*answer)
        return place._replace(geometry=Geometry(*place.geometry), key=place.key and Key(*place.key))


def _find(table: Table, reach: Reach, key: list[Any] | None, cache_id: int, row: int) -> Place:
    entry, row = table.find(Key(*key)) if key else (table.get(cache_id), row)
    passing = None
    if entry.pages and not entry.blocks:
        passing = Key(*key) if key else entry.keys.get(row)
    name = str(table.view(reach, entry).name)
    return Place(
        name, entry.id, entry.geometry, entry.blocks, entry.remote_accessible, row, passing
    )


def _settle(table: Table, _: Reach, key: list[Any], cache_id: int, used: list[int]) -> bool:
    """Ends a pull that has used up a range of tensors, and says whether the key still stood."""
    return table.tick_off(Key(*key), cache_id, range(*used))


def _locate(table: Table, reach: Reach, addresses: list[int]) -> list[tuple[str, int, int, int]]:
    """The cache's name, the tensor, the offset, and the bytes that follow, for each address."""
    return [
        (str(table.view(reach, entry).name), tensor, offset, entry.geometry.tensor_bytes - offset)
        for entry, tensor, offset in table.locate(addresses)
    ]


ANSWERS: dict[str, Callable[..., Any]] = {"find": _find, "settle": _settle, "locate": _locate}
