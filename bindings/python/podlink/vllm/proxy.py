"""Serves the OpenAI API in front of vLLM's prefill and decode instances.

    python -m podlink.vllm.proxy --port 8000 --prefill URL --decode URL

A request goes to a prefill instance for one token, and then to a decode instance, along with the
answer's `kv_transfer_params`, which say where the prompt's KV blocks are.
"""

from __future__ import annotations

import argparse
import collections
import json
import logging
import urllib.parse
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
from aiohttp import web

_TRANSFER = "kv_transfer_params"
_PASSED_HEADERS = ("Authorization", "X-Request-Id", "traceparent", "tracestate")
_MAX_REQUEST_BYTES = 256 << 20
# The only time limit: a request may queue and generate for as long as it takes.
_CONNECT_SECONDS = 10

_log = logging.getLogger("podlink.vllm.proxy")


def _failure(kind: type[web.HTTPException], message: str) -> web.HTTPException:
    """An error in the form that OpenAI's clients read."""
    error = {"message": message, "type": kind.__name__, "code": kind.status_code}
    return kind(text=json.dumps({"error": error}), content_type="application/json")


async def _body_of(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError) as error:
        raise _failure(web.HTTPBadRequest, f"the request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise _failure(web.HTTPBadRequest, "the request must be a JSON object")
    if body.get(_TRANSFER) is not None:
        # With it, a client could have an instance dial any address, or read another's blocks.
        raise _failure(web.HTTPBadRequest, f"only the proxy may set {_TRANSFER}; leave it out")
    return body


def _can_transfer(body: dict[str, Any]) -> bool:
    """Whether the request is one sequence, and needs nothing of its prompt but the KV blocks.

    vLLM would give the first sequence's blocks to all the others.
    """
    prompt = body.get("prompt")
    return not (
        (isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int))
        or body.get("n") not in (None, 1)
        or body.get("use_beam_search")
        or body.get("prompt_embeds") is not None
        or body.get("prompt_logprobs") is not None
        or (body.get("echo") and body.get("logprobs") is not None)
    )


def _for_prefill(body: dict[str, Any]) -> dict[str, Any]:
    dropped = ("max_completion_tokens", "min_tokens", "stream", "stream_options")
    kept = {key: value for key, value in body.items() if key not in dropped}
    return {**kept, "max_tokens": 1, _TRANSFER: {"do_remote_decode": True}}


async def _pass_on(answer: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    """Sends an instance's answer to the client, piece by piece as it comes."""
    content_type = answer.headers.get("Content-Type", "application/json")
    response = web.StreamResponse(status=answer.status, headers={"Content-Type": content_type})
    try:
        await response.prepare(request)
        async for piece in answer.content.iter_any():
            await response.write(piece)
    except (aiohttp.ClientError, ConnectionError) as error:
        _log.warning("the answer from %s broke off: %s", answer.url, error)
        if request.transport is not None:
            request.transport.close()  # a proper end would make half an answer look whole
    return response


class _Instances:
    """The instances of one role, which take requests in turn."""

    def __init__(self, role: str, urls: Sequence[str]) -> None:
        self._role, self._urls = role, collections.deque(urls)

    async def ask(
        self, session: aiohttp.ClientSession, request: web.Request, body: dict[str, Any] | None
    ) -> aiohttp.ClientResponse:
        """Returns the answer of the next instance that takes a connection."""
        headers = {key: request.headers[key] for key in _PASSED_HEADERS if key in request.headers}
        urls = list(self._urls)
        self._urls.rotate(-1)
        for url in urls:
            try:
                return await session.request(
                    request.method, url + request.path, json=body, headers=headers
                )
            except aiohttp.ClientError as error:
                problem = f"the {self._role} instance at {url} did not answer: {error}"
                _log.warning(problem)
                unsent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
                if not isinstance(error, unsent):
                    break  # the request itself may be what ended it
        raise _failure(web.HTTPBadGateway, problem)


class _Proxy:
    def __init__(self, prefill: Sequence[str], decode: Sequence[str]) -> None:
        self._prefill, self._decode = _Instances("prefill", prefill), _Instances("decode", decode)

    async def connect(self, _: web.Application) -> AsyncIterator[None]:
        # A connection for each request, since an instance may close an idle one as it is reused.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            yield

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body = await _body_of(request)
        if _can_transfer(body):
            async with await self._prefill.ask(self._session, request, _for_prefill(body)) as first:
                if first.status != 200:
                    return await _pass_on(first, request)
                try:
                    body[_TRANSFER] = (await first.json())[_TRANSFER]
                except (aiohttp.ClientError, ValueError, KeyError, TypeError) as error:
                    problem = f"{first.url} did not answer as a prefill instance does: {error!r}"
                    raise _failure(web.HTTPBadGateway, problem) from None
        return await self.forward(request, body)

    async def forward(
        self, request: web.Request, body: dict[str, Any] | None = None
    ) -> web.StreamResponse:
        async with await self._decode.ask(self._session, request, body) as answer:
            return await _pass_on(answer, request)


def _url(text: str) -> str:
    try:
        url = urllib.parse.urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8100")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m podlink.vllm.proxy",
        description="Serves the OpenAI API in front of vLLM's prefill and decode instances.",
    )
    parser.add_argument("--host", default="127.0.0.1", help="where to listen (default: loopback)")
    parser.add_argument("--port", type=int, default=8000, help="(default: 8000)")
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            type=_url,
            nargs="+",
            action="extend",
            required=True,
            metavar="URL",
            help=f"the {role} instances, which take requests in turn",
        )
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")

    proxy = _Proxy(options.prefill, options.decode)
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.cleanup_ctx.append(proxy.connect)
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, proxy.generate)
    for path in ("/v1/models", "/health"):
        app.router.add_get(path, proxy.forward)
    try:
        # Cancelling a handler closes its connection to the instance, which aborts the request.
        web.run_app(app, host=options.host, port=options.port, handler_cancellation=True)
    except (OSError, OverflowError) as error:
        parser.exit(1, f"cannot listen on {options.host}:{options.port}: {error}\n")


if __name__ == "__main__":
    main()
