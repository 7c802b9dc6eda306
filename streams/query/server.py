"""The query API's HTTP server. It runs on the worker's event loop, so a query needs no other thread or process."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus

import msgspec
from aiohttp import web

from curbcast.schemas.access_policy import AccessPolicy
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.queries import (
    EXPLANATION_PATH,
    FEATURES_PATH,
    MAX_BODY_BYTES,
    MAX_QUEUED_QUERIES,
    ORDER_QUOTE_PATH,
    PREFIX_HEADER,
    TRIP_QUOTE_PATH,
    Query,
    QueryError,
    build_invalid_query_error,
)
from curbcast.schemas.settings import Settings
from curbcast.streams.query.listener import bind_next_free_port, get_advertised_address
from curbcast.streams.query.metrics import QueryMetrics
from curbcast.streams.query.openapi import OPENAPI_PATH, build_openapi_description
from curbcast.streams.query.request_parser import RequestParser
from curbcast.streams.query.router import PARTIAL_QUERY_PATH, QueryRouter

log = logging.getLogger("curbcast.worker")

_METHODS_BY_PATH = {
    ORDER_QUOTE_PATH: "POST",
    TRIP_QUOTE_PATH: "POST",
    EXPLANATION_PATH: "GET",
    FEATURES_PATH: "GET",
    OPENAPI_PATH: "GET",
    PARTIAL_QUERY_PATH: "POST",
}
_RESPONSE_HEADERS = {
    "content-type": "application/json",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "server": "curbcast",
}
_RETRY_HEADERS = {"retry-after": "1"}
_RETRIED_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_BODY_TIMEOUT_S = 5
_SHUTDOWN_TIMEOUT_S = 0.2

_decode_query = msgspec.msgpack.Decoder(Query).decode


class QueryServer:
    """Binds the `api` address of `settings` at once. Raises `CurbcastError` if that fails or would be unsafe."""

    def __init__(self, settings: Settings, metrics: QueryMetrics) -> None:
        host, _, _ = settings.api.rpartition(":")
        self._policy = AccessPolicy("api", host, settings.api_names, settings.api_token)
        self._prefix = settings.prefix
        self._definitions = load_feature_definitions(settings)
        self._metrics = metrics
        self._parser = RequestParser(settings)
        self._running_query_count = 0
        self._listener = bind_next_free_port("queries", settings.api, lambda *address: socket.create_server(address))
        self.address = get_advertised_address(self._listener)

    @asynccontextmanager
    async def serve_queries(self, router: QueryRouter) -> AsyncIterator[None]:
        """Answer requests through `router` until the context exits."""

        async def handle_request(request: web.BaseRequest) -> web.Response:
            start_time_s = time.perf_counter()
            response = await self._build_response(request, router)
            path = request.path if request.path in _METHODS_BY_PATH else "other"
            self._metrics.record_response(path, response.status, time.perf_counter() - start_time_s)
            return response

        # An access log would contain order ids. A compressed body could expand past the limit.
        server = web.Server(handle_request, access_log=None, auto_decompress=False)
        runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
        await runner.setup()
        await web.SockSite(runner, self._listener).start()
        log.info("queries at http://%s", self.address)
        try:
            yield
        finally:
            await runner.cleanup()

    async def _build_response(self, request: web.BaseRequest, router: QueryRouter) -> web.Response:
        if request.headers.get(PREFIX_HEADER, self._prefix) != self._prefix:
            return _build_error_response(HTTPStatus.MISDIRECTED_REQUEST, "this worker has another `prefix`")
        local_address, *_ = request.get_extra_info("sockname", ("",))
        if refusal := self._policy.check_request(request.headers, local_address, request.path != OPENAPI_PATH):
            return _build_error_response(*refusal)
        method = _METHODS_BY_PATH.get(request.path)
        if method is None:
            return _build_error_response(HTTPStatus.NOT_FOUND, f"unknown path; {OPENAPI_PATH} describes the API")
        if request.method != method:
            return _build_error_response(HTTPStatus.METHOD_NOT_ALLOWED, f"use {method}", {"allow": method})
        try:
            body = await _read_body(request) if method == "POST" else b""
            return web.Response(body=await self._run_query(request, body, router), headers=_RESPONSE_HEADERS)
        except QueryError as error:
            headers = _RETRY_HEADERS if error.status in _RETRIED_STATUSES else None
            return _build_error_response(error.status, error.detail, headers)

    async def _run_query(self, request: web.BaseRequest, body: bytes, router: QueryRouter) -> bytes:
        if self._running_query_count >= MAX_QUEUED_QUERIES:
            detail = f"{MAX_QUEUED_QUERIES} queries are already waiting, the limit"
            raise QueryError(HTTPStatus.TOO_MANY_REQUESTS, detail)
        self._running_query_count += 1
        try:
            if request.path == OPENAPI_PATH:
                return msgspec.json.encode(build_openapi_description(self._definitions))
            if request.path == PARTIAL_QUERY_PATH:
                return msgspec.msgpack.encode(await router.run_local_query(_parse_forwarded_query(body)))
            return await router.answer_query(self._parse_query(request, body))
        finally:
            self._running_query_count -= 1

    def _parse_query(self, request: web.BaseRequest, body: bytes) -> Query:
        if request.path == TRIP_QUOTE_PATH:
            return self._parser.parse_trip_quote(body)
        if request.path == ORDER_QUOTE_PATH:
            return self._parser.parse_order_quote(body)
        if request.path == EXPLANATION_PATH:
            return self._parser.parse_explanation(request.query)
        return self._parser.parse_features(request.query)


async def _read_body(request: web.BaseRequest) -> bytes:
    body = b""
    is_too_long = (request.content_length or 0) > MAX_BODY_BYTES
    try:
        if not is_too_long and request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            while not is_too_long and (chunk := await request.content.readany()):
                body += chunk
                is_too_long = len(body) > MAX_BODY_BYTES
    except TimeoutError, ConnectionError:
        raise QueryError(HTTPStatus.REQUEST_TIMEOUT, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    if is_too_long:
        raise QueryError(HTTPStatus.CONTENT_TOO_LARGE, f"the body is longer than {MAX_BODY_BYTES} bytes, the limit")
    return body


def _parse_forwarded_query(body: bytes) -> Query:
    try:
        query: Query = _decode_query(body)
    except (ValueError, RecursionError) as error:
        raise build_invalid_query_error(f"the body is not a query of this version: {error}") from None
    return query


def _build_error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode({"detail": detail})
    return web.Response(status=status, body=body, headers={**_RESPONSE_HEADERS, **(headers or {})})
