"""The Faust app that runs a worker: its two agents, a timer for periodic jobs, and the task manager."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, closing
from typing import override

import faust
from faust.app.base import BootStrategy
from faust.types import FixupT

from curbcast.streams.query.router import QueryRouter
from curbcast.streams.worker.agents import BatchAgent
from curbcast.streams.worker.context import WorkerContext
from curbcast.streams.worker.periodic_jobs import JOB_INTERVAL_S, PeriodicJob, TimerWatchdog
from curbcast.streams.worker.query_agent import QueryAgent
from curbcast.streams.worker.supervision import supervise_services
from curbcast.streams.worker.task_manager import TaskManager


class _ChannelsOnlyBootStrategy(BootStrategy):
    """Disables Faust's Kafka clients, because its topic streams acknowledge an event even when the agent raises."""

    enable_kafka = False
    enable_web = False
    enable_sensors = False


class _WorkerApp(faust.App):
    BootStrategy = _ChannelsOnlyBootStrategy

    @override
    def _init_fixups(self) -> list[FixupT]:
        """Disable Faust's Django integration, which `DJANGO_SETTINGS_MODULE` would enable."""
        return []

    @override
    async def on_first_start(self) -> None:
        """Skip the creation of Faust's data directory: all state is in Redis."""


def create_faust_app(app_id: str) -> faust.App:
    """Return an app named `app_id` on the running event loop, without Faust's own transport, tables or web server."""
    # With an empty `env`, variables such as `BROKER_URL` and `TIMEZONE` do not override Faust's settings.
    return _WorkerApp(app_id, store="memory://", web_enabled=False, env={}, loop=asyncio.get_running_loop())


@asynccontextmanager
async def _serve_queries(context: WorkerContext, query_agent: QueryAgent) -> AsyncIterator[None]:
    if context.query_server is None:
        yield
        return
    router = QueryRouter(context.settings, query_agent.submit_query, lambda: context.heartbeat_reporter.api_addresses)
    async with context.query_server.serve_queries(router), aclosing(router):
        yield


async def run_faust_app(context: WorkerContext) -> None:
    """Run the worker until `context.is_stopping` is set. Raises the error that stopped it, if any."""
    app = create_faust_app(context.settings.prefix)
    batch_agent = BatchAgent(app)
    query_agent = QueryAgent(app, context)
    with ExitStack() as resources:
        # Runs last, so that no heartbeat is written after the deletion.
        resources.callback(context.heartbeat_reporter.delete_heartbeat)
        topic_job = PeriodicJob(context.topic_monitor.refresh_topics)
        heartbeat_job = PeriodicJob(context.heartbeat_reporter.write_heartbeat)
        resources.callback(heartbeat_job.wait_for_completion)
        jobs = [topic_job, heartbeat_job, PeriodicJob(context.partition_monitor.probe_partitions)]
        jobs.append(PeriodicJob(context.output_monitor.check_outputs))
        if context.settings.models is not None:
            jobs.append(PeriodicJob(context.model_watcher.reload_models))
        for job in jobs:
            resources.enter_context(closing(job))

        async def trigger_periodic_jobs() -> None:
            for job in jobs:
                job.trigger_call()

        app.timer(JOB_INTERVAL_S, traced=False)(trigger_periodic_jobs)
        resources.enter_context(closing(TimerWatchdog([topic_job, heartbeat_job])))
        # Faust normally resumes its channels after a rebalance of its own consumer, which is disabled.
        app.flow_control.resume()
        await app.start()
        try:
            async with _serve_queries(context, query_agent):
                await supervise_services(app, [TaskManager(context, batch_agent)])
        finally:
            await app.stop()
