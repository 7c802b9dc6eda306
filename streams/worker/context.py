"""The objects that live as long as a worker process, and the start-up checks that create them."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import msgspec
import redis

from curbcast.schemas.accuracy import ACCURACY_KEY, Accuracy, summarise
from curbcast.schemas.definitions import pin_feature_definitions
from curbcast.schemas.kernels import load_kernels
from curbcast.schemas.queries import Query, QueryResult
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.redis_client import make_redis_client
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore
from curbcast.streams.checkpoint.worker_settings import WorkerSettingsCheck
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.clients import fetch_cluster_metadata
from curbcast.streams.kafka.topics import is_built_in_broker
from curbcast.streams.query.server import QueryServer
from curbcast.streams.source.poison_records import PoisonRecordTracker
from curbcast.streams.worker.heartbeat_reporter import HeartbeatReporter
from curbcast.streams.worker.metrics_server import start_metrics_server
from curbcast.streams.worker.model_watcher import ModelWatcher
from curbcast.streams.worker.optional_tasks import prepare_topics
from curbcast.streams.worker.output_monitor import OutputMonitor
from curbcast.streams.worker.partition_monitor import PartitionMonitor
from curbcast.streams.worker.stats import WorkerStats
from curbcast.streams.worker.topic_monitor import TopicMonitor

log = logging.getLogger("curbcast.worker")

_MONITORING_REDIS_TIMEOUT_S = 1
# The built-in broker waits for the whole of this time, even when records arrive.
_BUILT_IN_BROKER_OPTIONS = {"fetch.wait.max.ms": 3}


@dataclass(kw_only=True)
class WorkerContext:
    settings: Settings
    stats: WorkerStats
    model_watcher: ModelWatcher
    topic_monitor: TopicMonitor
    partition_monitor: PartitionMonitor
    output_monitor: OutputMonitor
    heartbeat_reporter: HeartbeatReporter
    settings_check: WorkerSettingsCheck
    # None if `api` is off.
    query_server: QueryServer | None
    # Set while a stream task is reading.
    run_query: Callable[[Query], QueryResult] | None = None
    poison_tracker: PoisonRecordTracker = field(default_factory=PoisonRecordTracker)
    # Set it to stop the worker after a final checkpoint.
    is_stopping: bool = False


def create_worker_context(settings: Settings) -> WorkerContext:
    """Validate `settings`, load the models, check both servers, create missing topics and start the metrics server.

    Raises `CurbcastError` for any problem, including an unreachable server. Only later outages are retried.
    """
    settings = pin_feature_definitions(settings)
    # An invalid zones file or model name must fail here, before joining the group causes a rebalance.
    Engine(settings).register_disabled_tasks()
    # Nor may the shards wait for a compilation.
    load_kernels()
    model_watcher = ModelWatcher(settings)
    topic_monitor = TopicMonitor(settings)
    stats = WorkerStats()
    settings_check = WorkerSettingsCheck(settings, stats.worker_id)
    with closing(RedisCheckpointStore(settings)) as store:
        settings_check.check_before_joining(store)
    if is_built_in_broker(fetch_cluster_metadata(settings).cluster_id):
        settings = msgspec.structs.replace(settings, kafka_options=_BUILT_IN_BROKER_OPTIONS | settings.kafka_options)
    if (permitted_settings := prepare_topics(settings, topic_monitor.topic_kinds)) is not settings:
        settings = permitted_settings
        model_watcher = ModelWatcher(settings)
    for topic in sorted(topic_monitor.optional_topics.difference(topic_monitor.fetch_topics())):
        log.warning("the topic %s of a declared source is missing or hidden; it will be read once it appears", topic)
    redis_client = make_redis_client(settings, timeout_s=_MONITORING_REDIS_TIMEOUT_S)
    if settings.metrics != "off":
        read_accuracy = partial(_read_accuracy, settings, redis_client)
        stats.metrics_address = start_metrics_server(settings.metrics, stats, read_accuracy)
    query_server = None if settings.api == "off" else QueryServer(settings, stats.query_metrics)
    stats.api_address = query_server.address if query_server else None
    heartbeat_reporter = HeartbeatReporter(settings, redis_client, stats, model_watcher)
    # A worker that starts at the same time with another `predict` must see this one.
    with suppress(redis.RedisError):
        heartbeat_reporter.write_heartbeat()
    partition_monitor = PartitionMonitor(settings, topic_monitor)
    return WorkerContext(
        settings=settings,
        stats=stats,
        model_watcher=model_watcher,
        topic_monitor=topic_monitor,
        partition_monitor=partition_monitor,
        output_monitor=OutputMonitor(settings, partition_monitor),
        heartbeat_reporter=heartbeat_reporter,
        settings_check=settings_check,
        query_server=query_server,
    )


def _read_accuracy(settings: Settings, redis_client: redis.Redis) -> Accuracy:
    try:
        return summarise(cast(list[bytes], redis_client.hvals(settings.key(ACCURACY_KEY))))
    except redis.RedisError:
        return summarise([])
