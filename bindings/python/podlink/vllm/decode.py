"""The scheduler's part on a decode instance: what is loaded, declined and refused."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from podlink._ffi.native import invalid
from podlink.errors import Code, Error
from podlink.vllm import groups
from podlink.vllm.layout import Layout, check_match
from podlink.vllm.messages import Load, Span
from podlink.vllm.metrics import logger
from podlink.vllm.scheduler import SchedulerSide
from podlink.vllm.ticket import Locator, Ticket, prompt_digest, read_locator, read_ticket

_REMEMBERED_KEYS = 4096


@dataclass
class _Arrival:
    """A request that was prefilled elsewhere, until it is given blocks."""

    locator: Locator | None = None
    ticket: Ticket | None = None  # None if the request is refused
    local_tokens: int = 0


class Decode:
    def __init__(self, side: SchedulerSide) -> None:
        self._side = side
        self._arrivals: dict[str, _Arrival] = {}
        self._loading: set[str] = set()
        self._aborted: set[str] = set()
        # A hold is read once. Requests that repeat its key, as with n > 1, follow the first.
        self._owners: OrderedDict[str, str] = OrderedDict()
        self._followers: dict[str, str] = {}

    def arrive(self, request: Any) -> None:
        params = request.kv_transfer_params
        if isinstance(params, dict):
            if params.get("do_remote_prefill"):
                self._admit(request, params)
        elif params is not None:
            request.kv_transfer_params = None  # or vLLM's scheduler would fail on it
            _log_refusal(request, f"kv_transfer_params must be an object, not {params!r:.100}")
            self._arrivals[request.request_id] = _Arrival()

    def finish(self, name: str) -> None:
        self._followers.pop(name, None)
        if (arrival := self._arrivals.pop(name, None)) is not None:
            self._decline(arrival)
        if name in self._loading:
            self._aborted.add(name)
            self._side.orders.aborts.append(name)

    def _admit(self, request: Any, params: Mapping[str, Any]) -> None:
        name, arrival = request.request_id, _Arrival()
        try:
            locator = read_locator(params)
            if (owner := self._owners.get(locator.key)) is None:
                arrival.locator, self._owners[locator.key] = locator, name
                if len(self._owners) > _REMEMBERED_KEYS:
                    self._owners.popitem(last=False)
            ticket = read_ticket(params, locator)
            if owner is not None:
                self._followers[name] = owner
                return
            arrival.ticket = self._checked(request, locator, ticket)
            self._side.orders.arrivals.append(locator)
        except Error as error:
            if not request.abort_immediately:  # which stands in for a rejected one, with no prompt
                _log_refusal(request, error)
            self._decline(arrival)
            arrival.locator = None
        self._arrivals[name] = arrival

    def _checked(self, request: Any, locator: Locator, ticket: Ticket) -> Ticket:
        if request.kv_transfer_params.get("do_remote_decode"):
            raise invalid("kv_transfer_params have both do_remote_prefill and do_remote_decode")
        if not self._side.role.is_kv_consumer:
            raise invalid("it was sent to decode on an instance whose kv_role is kv_producer")
        layout = _matching(ticket.layout, self._side.workers[0].layout)
        if (layout.width, len(ticket.spans)) != (len(locator.addresses), len(self._side.groups)):
            raise invalid("kv_transfer_params disagree with their own remote_layout")
        if (
            ticket.tokens > request.num_prompt_tokens - self._side.stops_early
            or prompt_digest(request, ticket.tokens) != ticket.prompt
        ):
            raise Error(
                Code.FAILED_PRECONDITION,
                f"its prompt of {request.num_prompt_tokens} tokens does not go on from the"
                f" {ticket.tokens} that were prefilled, or its LoRA adapter is another",
            )
        return ticket

    def may_load(self, request: Any) -> bool:
        return request.request_id in self._arrivals

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """None puts the request off."""
        if (arrival := self._arrivals.get(request.request_id)) is None:
            owner = self._followers.get(request.request_id)
            # Once the first has its blocks, the others find them in the prefix cache.
            return None if owner in self._loading or owner in self._arrivals else 0
        arrival.local_tokens = local_tokens
        if arrival.ticket is None:  # only a load that fails brings kv_load_failure_policy to bear
            return int(request.num_tokens) - local_tokens
        end = arrival.ticket.tokens
        if not self._side.stops_early:
            end = min(end, request.num_prompt_tokens - self._side.tail)
        return max(0, end - local_tokens)

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        name = request.request_id
        if (arrival := self._arrivals.pop(name, None)) is None:
            return
        if not external_tokens:
            self._decline(arrival)
            return
        self._loading.add(name)
        if arrival.locator and arrival.ticket:
            try:
                spans = self._spans(arrival.ticket, blocks, arrival.local_tokens + external_tokens)
                self._side.orders.loads.append(Load(name, arrival.locator, arrival.ticket, spans))
                return
            except Error as error:
                _log_refusal(request, error)
                self._decline(arrival)
        self._side.orders.refusals.append(name)

    def _spans(self, ticket: Ticket, blocks: Any, tokens: int) -> list[Span]:
        """The blocks to load, if the holds have every token that the model will look at."""
        side, own = self._side, self._side.workers[0].layout
        if side.stops_early and tokens != ticket.tokens:
            raise invalid(f"vLLM wants the state after {tokens} tokens, not {ticket.tokens}")
        pairs = zip(side.groups, side.config.select_transfer_block_ids(blocks.blocks), strict=True)
        spans = [groups.wanted_span(group, table, tokens) for group, table in pairs]
        theirs, ours = _matching(ticket.layout, own), _matching(own, own)
        for source, target in zip(theirs.caches, ours.caches, strict=True):
            span, (first, count) = spans[target.group], ticket.spans[target.group]
            if target.paged:
                own_size = side.groups[target.group].block_size
                size = own_size * source.block_length // target.block_length
                start = max(span.first * own_size, side.skipped_tokens(target.group, tokens))
                whole = start >= tokens or first * size <= start < tokens <= (first + count) * size
            else:
                whole = count == len(span.blocks) == 1
            if not whole:
                raise invalid(f"the prefill instance holds too few blocks of {target.layers}")
        return spans

    def _decline(self, arrival: _Arrival) -> None:
        if arrival.locator is not None:
            self._side.orders.declines.append(arrival.locator)

    def loads_ended(self, finished: set[str], failed: set[str]) -> None:
        for name in finished & self._loading:
            if name in failed:
                self._side.stats.count("loads", "failed")
            elif name in self._aborted:
                self._side.stats.count("aborted_loads")
            else:
                self._side.stats.count("loads", "succeeded")
        self._loading -= finished
        self._aborted -= finished


@functools.lru_cache(maxsize=64)
def _matching(prefill: str, decode: str) -> Layout:
    try:
        layout = Layout.decode(prefill)
        check_match(layout, Layout.decode(decode))
        sizes = [layout.width, *(n for c in layout.caches for n in (c.split, *c.shape))]
        if not all(type(size) is int and 0 < size < 2**31 for size in sizes):
            raise ValueError("a size is out of range")
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise invalid(
            f"remote_layout in kv_transfer_params cannot be read ({error}); both instances need"
            " the same release of podlink"
        ) from None
    return layout


def _log_refusal(request: Any, why: object) -> None:
    logger.error("podlink cannot load request %s: %s", request.request_id, why)
