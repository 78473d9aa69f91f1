"""The connector in vLLM's scheduler: decides what is held, loaded and declined. It has no node."""

import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from podlink._ffi.native import invalid
from podlink.errors import Code, Error
from podlink.vllm import groups
from podlink.vllm.config import Settings, unsupported
from podlink.vllm.layout import TOKEN_AXIS, Layout, check_match
from podlink.vllm.messages import Handshake, Hold, Load, Orders, Span
from podlink.vllm.metrics import Stats, logger
from podlink.vllm.ticket import (
    Locator,
    Ticket,
    prompt_digest,
    read_locator,
    read_ticket,
    write_params,
)

_REMEMBERED_KEYS = 4096
_COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Arrival:
    """A request that was prefilled elsewhere, until it is given blocks."""

    locator: Locator | None = None
    ticket: Ticket | None = None  # None if the request is refused
    local_tokens: int = 0


class SchedulerSide:
    def __init__(self, settings: Settings, vllm_config: Any, kv_cache_config: Any) -> None:
        self._lease = settings.lease
        self._role = vllm_config.kv_transfer_config
        self._width = vllm_config.parallel_config.tensor_parallel_size
        self._config = kv_cache_config
        self._groups = kv_cache_config.transfer_groups
        # Decode computes the prompt's end itself, to sample from it and to make its own drafts.
        self._tail = max(1, vllm_config.num_reprefillable_tokens)
        self._lookahead = vllm_config.num_hash_lookahead_tokens
        # A state cannot be wound back, and a window has dropped blocks that the tail needs.
        self._stops_early = not all(map(groups.keeps_every_prefix, self._groups))
        self._workers: list[Handshake] = []
        self._manager: Any = None
        self._orders = Orders()
        self._cut_short: set[str] = set()
        self._arrivals: dict[str, _Arrival] = {}
        self._loading: set[str] = set()
        self._aborted: set[str] = set()
        # A hold is read once. Requests that repeat its key, as with n > 1, follow the first.
        self._owners: OrderedDict[str, str] = OrderedDict()
        self._followers: dict[str, str] = {}
        self.stats = Stats()

    def bind(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager

    def meet(self, workers: Mapping[int, Handshake]) -> None:
        self._workers = [workers[rank] for rank in range(self._width)]
        if not all(isinstance(worker, Handshake) for worker in self._workers):
            raise unsupported("a MultiConnector in which another connector shakes hands too")

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def has_orders(self) -> bool:
        return not self._orders.is_empty()

    def arrive(self, request: Any) -> None:
        params = request.kv_transfer_params
        if params is None:
            return
        if not isinstance(params, dict):
            request.kv_transfer_params = None  # or vLLM's scheduler would fail on it
            _log_refusal(request, f"kv_transfer_params must be an object, not {params!r:.100}")
            self._arrivals[request.request_id] = _Arrival()
            return
        if params.get("do_remote_decode") and self._role.is_kv_producer and self._stops_early:
            self._cut_tail(request)
        if params.get("do_remote_prefill"):
            self._admit(request, params)

    def finish(
        self, request: Any, tables: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether the request's blocks are held, and the parameters that lead to them."""
        name = request.request_id
        self._followers.pop(name, None)
        if (arrival := self._arrivals.pop(name, None)) is not None:
            self._decline(arrival)
        if name in self._loading:
            self._aborted.add(name)
            self._orders.aborts.append(name)
        was_cut = name in self._cut_short
        self._cut_short.discard(name)
        params = request.kv_transfer_params
        if not params or not params.get("do_remote_decode") or request.status not in _COMPLETE:
            return False, None
        if not self._role.is_kv_producer:
            logger.error("podlink holds nothing for request %s: kv_role is kv_consumer", name)
            return False, None
        return True, self._hold(request, tables, was_cut)

    # Prefill

    def _cut_tail(self, request: Any) -> None:
        """Makes the request stop where decode will take it up."""
        kept = request.num_prompt_tokens - self._tail
        in_media = any(
            f.mm_position.offset + f.mm_position.length > kept for f in request.mm_features
        )
        if kept < 1 or in_media or request.resumable or request.skip_reading_external_kv:
            return
        for inputs in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
            if (values := getattr(request, inputs)) is not None:
                setattr(request, inputs, values[:kept])
        del request._all_token_ids[kept:]
        request.num_prompt_tokens, request.max_tokens = kept, 1
        request.truncate_block_hashes(self._config.hash_block_size, self._lookahead)
        self._cut_short.add(request.request_id)

    def _hold(self, request: Any, tables: Sequence[list[int]], was_cut: bool) -> dict[str, Any]:
        computed = request.num_computed_tokens
        tokens = max(0, min(computed - request.num_in_flight_tokens, request.num_prompt_tokens))
        if self._stops_early and not (was_cut and computed == tokens):
            tokens = 0  # decode computes it all
        null = self._manager.block_pool.null_block.block_id
        pairs = zip(self._groups, self._config.select_transfer_block_ids(tables), strict=True)
        spans = [groups.held_span(group, table, tokens, null) for group, table in pairs]
        extents = tuple((span.first, len(span.blocks)) for span in spans)
        ticket = Ticket(self._workers[0].layout, tokens, prompt_digest(request, tokens), extents)
        addresses = [worker.address for worker in self._workers]
        incarnations = [worker.incarnation for worker in self._workers]
        params = write_params(addresses, incarnations, self._lease, ticket)
        self._orders.holds.append(Hold(request.request_id, params["remote_key"], spans))
        return params

    # Decode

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
            self._orders.arrivals.append(locator)
        except Error as error:
            if not request.abort_immediately:  # which stands in for a rejected one, with no prompt
                _log_refusal(request, error)
            self._decline(arrival)
            arrival.locator = None
        self._arrivals[name] = arrival

    def _checked(self, request: Any, locator: Locator, ticket: Ticket) -> Ticket:
        if not self._role.is_kv_consumer:
            raise invalid("it was sent to decode on an instance whose kv_role is kv_producer")
        layout = _matching(ticket.layout, self._workers[0].layout)
        if (layout.width, len(ticket.spans)) != (len(locator.addresses), len(self._groups)):
            raise invalid("kv_transfer_params disagree with their own remote_layout")
        if (
            ticket.tokens > request.num_prompt_tokens - self._stops_early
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
        if not self._stops_early:
            end = min(end, request.num_prompt_tokens - self._tail)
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
                self._orders.loads.append(Load(name, arrival.locator, arrival.ticket, spans))
                return
            except Error as error:
                _log_refusal(request, error)
                self._decline(arrival)
        self._orders.refusals.append(name)

    def _spans(self, ticket: Ticket, blocks: Any, tokens: int) -> list[Span]:
        """The blocks to load, if the holds have every token that the model will look at."""
        if self._stops_early and tokens != ticket.tokens:
            raise invalid(f"vLLM wants the state after {tokens} tokens, not {ticket.tokens}")
        pairs = zip(
            self._groups, self._config.select_transfer_block_ids(blocks.blocks), strict=True
        )
        spans = [groups.wanted_span(group, table, tokens) for group, table in pairs]
        own = self._workers[0].layout
        for source, target in zip(
            _matching(ticket.layout, own).caches, _matching(own, own).caches, strict=True
        ):
            group, span = self._groups[target.group], spans[target.group]
            first, count = ticket.spans[target.group]
            if target.paged:
                managers = self._manager.coordinator.single_type_managers
                manager = managers[self._config.transfer_group_ids[target.group]]
                start = max(span.first * group.block_size, manager.get_num_skipped_tokens(tokens))
                theirs, ours = (c.split * c.shape[TOKEN_AXIS] for c in (source, target))
                size = theirs * group.block_size // ours
                whole = start >= tokens or (
                    first * size <= start and (first + count) * size >= tokens
                )
            else:
                whole = count == len(span.blocks) == 1
            if not whole:
                raise invalid(f"the prefill instance holds too few blocks of {target.layers}")
        return spans

    def _decline(self, arrival: _Arrival) -> None:
        if arrival.locator is not None:
            self._orders.declines.append(arrival.locator)

    def loads_ended(self, finished: set[str], failed: set[str]) -> None:
        for name in finished & self._loading:
            if name in failed:
                self.stats.count("loads", "failed")
            elif name in self._aborted:
                self.stats.count("aborted_loads")
            else:
                self.stats.count("loads", "succeeded")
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
