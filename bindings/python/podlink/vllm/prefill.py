"""The scheduler's part on a prefill instance: where a request stops, and what is then held."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from podlink.vllm import groups
from podlink.vllm.messages import Hold
from podlink.vllm.metrics import logger
from podlink.vllm.scheduler import SchedulerSide
from podlink.vllm.ticket import Ticket, prompt_digest, write_params

_COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Prefill:
    def __init__(self, side: SchedulerSide, lease: float, hash_lookahead: int) -> None:
        self._side, self._lease, self._lookahead = side, lease, hash_lookahead
        self._cut_short: set[str] = set()

    def arrive(self, request: Any) -> None:
        if _is_for_decode(request) and self._side.role.is_kv_producer and self._side.stops_early:
            self._cut_tail(request)

    def finish(self, request: Any, tables: Sequence[list[int]]) -> dict[str, Any] | None:
        """The parameters that lead to the request's blocks, if those are held."""
        name = request.request_id
        was_cut = name in self._cut_short
        self._cut_short.discard(name)
        if not _is_for_decode(request) or request.status not in _COMPLETE:
            return None
        if not self._side.role.is_kv_producer:
            logger.error("podlink holds nothing for request %s: kv_role is kv_consumer", name)
            return None
        return self._hold(request, tables, was_cut)

    def _cut_tail(self, request: Any) -> None:
        """Makes the request stop where decode will take it up."""
        kept = request.num_prompt_tokens - self._side.tail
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
        request.truncate_block_hashes(self._side.config.hash_block_size, self._lookahead)
        self._cut_short.add(request.request_id)

    def _hold(self, request: Any, tables: Sequence[list[int]], was_cut: bool) -> dict[str, Any]:
        computed = request.num_computed_tokens
        tokens = max(0, min(computed - request.num_in_flight_tokens, request.num_prompt_tokens))
        if self._side.stops_early and not (was_cut and computed == tokens):
            tokens = 0  # decode computes it all
        null = self._side.manager.block_pool.null_block.block_id
        pairs = zip(
            self._side.groups, self._side.config.select_transfer_block_ids(tables), strict=True
        )
        spans = [groups.held_span(group, table, tokens, null) for group, table in pairs]
        extents = tuple((span.first, len(span.blocks)) for span in spans)
        ticket = Ticket(
            self._side.workers[0].layout, tokens, prompt_digest(request, tokens), extents
        )
        addresses = [worker.address for worker in self._side.workers]
        incarnations = [worker.incarnation for worker in self._side.workers]
        params = write_params(addresses, incarnations, self._lease, ticket)
        self._side.orders.holds.append(Hold(request.request_id, params["remote_key"], spans))
        return params


def _is_for_decode(request: Any) -> bool:
    return bool(request.kv_transfer_params and request.kv_transfer_params.get("do_remote_decode"))
