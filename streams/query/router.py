"""Runs a query on this worker and on the owners of the other shards that it needs, and merges their results."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from heapq import nsmallest
from http import HTTPStatus

import aiohttp
import msgspec

from curbcast.schemas.queries import (
    PREFIX_HEADER,
    OrderQuoteQuery,
    OrderQuotes,
    Query,
    QueryError,
    QueryResult,
    build_unavailable_error,
)
from curbcast.schemas.settings import Settings

# Takes a `Query` and returns the receiver's own `QueryResult`, both as MessagePack. It is not part of the contract.
PARTIAL_QUERY_PATH = "/internal/query"
_PEER_TIMEOUT_S = 1.0
# An answer with any other status concerns the connection between the workers, and not the client's request.
_FORWARDED_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_CONTENT, HTTPStatus.TOO_MANY_REQUESTS)

_decode_result = msgspec.msgpack.Decoder(QueryResult).decode


class _ErrorBody(msgspec.Struct):
    detail: str


class QueryRouter:
    """`run_local_query` runs a query on this worker. `get_addresses` returns the API's HOST:PORT by shard."""

    def __init__(
        self,
        settings: Settings,
        run_local_query: Callable[[Query], Awaitable[QueryResult]],
        get_addresses: Callable[[], Mapping[int, str | None]],
    ) -> None:
        self.run_local_query = run_local_query
        self._get_addresses = get_addresses
        headers = {PREFIX_HEADER: settings.prefix}
        if settings.api_token:
            headers["authorization"] = f"Bearer {settings.api_token}"
        self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(_PEER_TIMEOUT_S))

    async def answer_query(self, query: Query) -> bytes:
        """Return the JSON response to `query`. Raises `QueryError` rather than answer from some of the shards."""
        results = [await self.run_local_query(query)]
        asked_addresses: set[str] = set()
        while missing_shards := _find_missing_shards(results):
            addresses = set(map(self._get_owner_address, missing_shards)) - asked_addresses
            if not addresses:
                raise build_unavailable_error(
                    f"shard {min(missing_shards)} is moving to another worker, or its owner's `api` address is not "
                    "reachable from this worker"
                )
            asked_addresses |= addresses
            results += await asyncio.gather(*(self._ask_peer(address, query) for address in addresses))
        if isinstance(query, OrderQuoteQuery):
            return _merge_quotes(results, query.nearest)
        for result in results:
            if result.body is not None:
                return result.body
        raise build_unavailable_error("the order is moving to another worker")

    async def aclose(self) -> None:
        await self._session.close()

    def _get_owner_address(self, shard: int) -> str:
        addresses = self._get_addresses()
        if shard not in addresses:
            raise build_unavailable_error(f"shard {shard} is moving to another worker")
        if (address := addresses[shard]) is None:
            raise build_unavailable_error(f"the worker that owns shard {shard} has `api` off")
        return address

    async def _ask_peer(self, address: str, query: Query) -> QueryResult:
        url = f"http://{address}{PARTIAL_QUERY_PATH}"
        try:
            async with self._session.post(url, data=msgspec.msgpack.encode(query), allow_redirects=False) as response:
                body = await response.read()
            if response.status == HTTPStatus.OK:
                return _decode_result(body)
            detail = msgspec.json.decode(body, type=_ErrorBody).detail
        except aiohttp.ClientError, TimeoutError, ValueError:
            raise build_unavailable_error(f"the worker at {address} does not respond") from None
        if response.status in _FORWARDED_STATUSES:
            raise QueryError(response.status, detail)
        raise build_unavailable_error(f"the worker at {address}: {detail}")


def _find_missing_shards(results: Sequence[QueryResult]) -> set[int]:
    """Return the required shards that no result covers. Raises `QueryError` if two results cover one shard."""
    owned_shards = [shard for result in results for shard in result.owned_shards]
    if len(set(owned_shards)) < len(owned_shards):
        raise build_unavailable_error(
            "two workers answered for one shard: it is moving, or they have the same `api` address"
        )
    return {shard for result in results for shard in result.required_shards}.difference(owned_shards)


def _merge_quotes(results: Sequence[QueryResult], nearest_count: int | None) -> bytes:
    entries = [entry for result in results for entry in result.quotes]
    if nearest_count:
        entries = nsmallest(nearest_count, entries, key=lambda entry: (entry[0], entry[1].courier_id))
    quotes = sorted((quote for _, quote in entries), key=lambda quote: (quote.pickup.eta_s, quote.courier_id))
    return msgspec.json.encode(OrderQuotes(quotes))
