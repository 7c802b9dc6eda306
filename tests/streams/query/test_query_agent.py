"""The order in which the worker's two agents run."""

import asyncio
import time
from contextlib import closing
from multiprocessing import Pipe
from types import SimpleNamespace

from curbcast.streams.source.pipe_polling import ReadableWaiter
from curbcast.streams.worker.agents import BatchAgent
from curbcast.streams.worker.app import create_faust_app
from curbcast.streams.worker.query_agent import QueryAgent


def test_batch_that_arrives_during_a_slow_query_precedes_the_waiting_queries():
    calls = []
    receiver, sender = Pipe(duplex=False)

    def run_slow_query(query):
        calls.append(query)
        if query == 1:
            sender.send("batch")
        time.sleep(0.005)

    async def read_batch(batch_agent):
        with closing(ReadableWaiter(receiver)) as waiter:
            await waiter.wait_until_readable(30)
        await batch_agent.submit_batch(SimpleNamespace(process_batch=calls.append), receiver.recv())

    async def run_agents():
        app = create_faust_app("test")
        batch_agent = BatchAgent(app)
        query_agent = QueryAgent(app, SimpleNamespace(run_query=run_slow_query))
        app.flow_control.resume()
        await app.start()
        try:
            await asyncio.gather(read_batch(batch_agent), *map(query_agent.submit_query, range(8)))
        finally:
            await app.stop()

    with receiver, sender:
        asyncio.run(run_agents())
    assert calls == [0, 1, "batch", *range(2, 8)]
