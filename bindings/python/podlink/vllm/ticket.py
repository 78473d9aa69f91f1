"""The kv_transfer_params that take a request from prefill to decode.

They pass through a proxy and come from a client, so nothing in them is trusted. The key of the
hold is a digest of all that says how to read its blocks: parameters that were changed name no hold.
Numbers travel inside strings, since some transports turn every number into a float.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from podlink._ffi.native import invalid
from podlink.errors import Error

MAX_WIDTH = 1024
MAX_TEXT = 1 << 20
_ADDRESS = re.compile(r"[\w.:%\[\]-]{1,255}:\d{1,5}", re.ASCII)
_INCARNATION = re.compile(r"[0-9a-f]{16}")
_KEY = re.compile(r"[0-9a-f]{32}")
_LEASE = re.compile(r"[1-9][0-9]{0,11}")


class Locator(NamedTuple):
    """Enough to renew and to decline a request's holds, one on each prefill rank."""

    addresses: tuple[str, ...]
    incarnations: tuple[str, ...]
    key: str
    lease: float


class Ticket(NamedTuple):
    """What the holds contain."""

    layout: str
    tokens: int
    prompt: str
    # For each group, the position of the first held block in the request's table, and their number.
    spans: tuple[tuple[int, int], ...]


def hold_key(key: str, rank: int) -> str:
    return f"{key}/{rank}"


def beacon_name(incarnation: str) -> str:
    """A cache that only this very worker has."""
    return f"vllm/{incarnation}"


def prompt_digest(request: Any, tokens: int) -> str:
    """Stands for the inputs from which the cache of the first `tokens` tokens is computed."""
    digest = hashlib.sha256(np.array(request.all_token_ids[:tokens], np.int64).tobytes())
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds[:tokens].float().cpu().numpy().tobytes())
    if request.lora_request is not None:
        digest.update(request.lora_request.lora_name.encode(errors="replace"))
    return digest.hexdigest()[:32]


def _key_of(width: int, layout: str, blocks: str) -> str:
    return hashlib.sha256(f"{width}\n{layout}\n{blocks}".encode(errors="replace")).hexdigest()[:32]


def write_params(
    addresses: Sequence[str], incarnations: Sequence[str], lease: float, ticket: Ticket
) -> dict[str, Any]:
    contents = [secrets.token_hex(16), ticket.tokens, ticket.prompt, ticket.spans]
    blocks = json.dumps(contents, separators=(",", ":"))
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_addresses": list(addresses),
        "remote_incarnations": list(incarnations),
        "remote_key": _key_of(len(addresses), ticket.layout, blocks),
        "remote_lease_ms": str(min(max(round(lease * 1000), 1), 10**12 - 1)),
        "remote_layout": ticket.layout,
        "remote_blocks": blocks,
    }


def _malformed(name: str, value: object) -> Error:
    found = "missing" if value is None else f"{value!r:.100}"
    return invalid(
        f"{name} in kv_transfer_params is {found}; pass on what a prefill instance with"
        " PodlinkConnector returned, unchanged"
    )


def _text(name: str, value: object, form: re.Pattern[str] | None = None) -> str:
    if not isinstance(value, str) or len(value) > MAX_TEXT or (form and not form.fullmatch(value)):
        raise _malformed(name, value)
    return value


def _texts(name: str, values: object, form: re.Pattern[str]) -> tuple[str, ...]:
    if not isinstance(values, list) or not 0 < len(values) <= MAX_WIDTH:
        raise _malformed(name, values)
    return tuple(_text(f"an entry of {name}", value, form) for value in values)


def read_locator(params: Mapping[str, Any]) -> Locator:
    addresses = _texts("remote_addresses", params.get("remote_addresses"), _ADDRESS)
    incarnations = _texts("remote_incarnations", params.get("remote_incarnations"), _INCARNATION)
    if len(addresses) != len(incarnations):
        raise _malformed("remote_addresses", list(addresses))
    key = _text("remote_key", params.get("remote_key"), _KEY)
    lease = int(_text("remote_lease_ms", params.get("remote_lease_ms"), _LEASE)) / 1000
    return Locator(addresses, incarnations, key, lease)


def read_ticket(params: Mapping[str, Any], locator: Locator) -> Ticket:
    layout = _text("remote_layout", params.get("remote_layout"))
    blocks = _text("remote_blocks", params.get("remote_blocks"))
    if _key_of(len(locator.addresses), layout, blocks) != locator.key:
        raise invalid("kv_transfer_params have been changed since the prefill instance made them")
    try:
        _, tokens, prompt, spans = json.loads(blocks)
        ticket = Ticket(layout, tokens, prompt, tuple((first, count) for first, count in spans))
    except (ValueError, TypeError, RecursionError):
        raise _malformed("remote_blocks", blocks) from None
    numbers = [tokens, *(number for span in ticket.spans for number in span)]
    if not all(type(number) is int and 0 <= number < 2**31 for number in numbers):
        raise _malformed("remote_blocks", blocks)
    return ticket
