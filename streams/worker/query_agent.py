"""The Faust agent that runs queries between event batches."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable
from dataclasses import dataclass
from http import HTTPStatus

import faust

from curbcast.schemas.queries import MAX_QUEUED_QUERIES, Query, QueryError, QueryResult, build_unavailable_error
from curbcast.streams.worker.context import WorkerContext

log = logging.getLogger("curbcast.worker")

# A standby worker has no state, so it asks the leader, whose result names any further shards.
_STANDBY_RESULT = QueryResult(owned_shards=frozenset(), required_shards=frozenset({0}))
# A query that takes longer than this is followed by enough idle iterations of the event loop for a waiting batch to be
# read and processed. Otherwise each of those iterations could run another such query.
_SLOW_QUERY_S = 0.002
_LOOP_ITERATIONS_PER_BATCH = 8


@dataclass(repr=False, eq=False)
class QueryMessage:
    query: Query
    reply: asyncio.Future[QueryResult]


class QueryAgent:
    """Runs one query at a time. A waiting event batch has priority over the queries that follow a slow one."""

    def __init__(self, app: faust.App, context: WorkerContext) -> None:
        self._context = context
        self._channel = app.channel(maxsize=MAX_QUEUED_QUERIES)
        app.agent(self._channel, name="run_queries")(self._run_queries)

    async def submit_query(self, query: Query) -> QueryResult:
        """Return this worker's result for `query`. Raises `QueryError`."""
        reply: asyncio.Future[QueryResult] = asyncio.get_running_loop().create_future()
        await self._channel.put(QueryMessage(query, reply))  # type: ignore[arg-type]
        return await reply

    async def _run_queries(self, messages: AsyncIterable[QueryMessage]) -> None:
        async for message in messages:
            if message.reply.cancelled():
                continue
            start_time_s = time.perf_counter()
            try:
                message.reply.set_result(self._run_query(message.query))
            except QueryError as error:
                # A new error has no traceback, which would keep a closed task's state in memory.
                message.reply.set_exception(QueryError(error.status, error.detail))
            except Exception:
                # A query changes no state, so the stream goes on.
                log.exception("a query failed")
                detail = "the query failed; see the worker's log"
                message.reply.set_exception(QueryError(HTTPStatus.INTERNAL_SERVER_ERROR, detail))
            if time.perf_counter() - start_time_s > _SLOW_QUERY_S:
                for _ in range(_LOOP_ITERATIONS_PER_BATCH):
                    await asyncio.sleep(0)

    def _run_query(self, query: Query) -> QueryResult:
        if self._context.run_query:
            return self._context.run_query(query)
        if self._context.stats.is_standby:
            return _STANDBY_RESULT
        raise build_unavailable_error("this worker is waiting for shards, or restoring their state")
