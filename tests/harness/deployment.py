"""Runs real workers against real servers, for tests and for the fault benchmark."""

import json
import os
import random
import signal
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import psutil
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from curbcast.client import Client, QueryError
from curbcast.local.process import ChildProcess
from curbcast.schemas.events import KEY_FIELDS
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.redis_client import make_redis_client
from curbcast.streams.kafka.clients import make_admin_client, make_consumer
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.streams.kafka.topics import ensure_topics
from curbcast.transfer.publishing import fetch_partition_bounds
from tests.harness.reference_etas import find_wrong_promises, find_wrong_timer_updates
from tests.harness.reference_model import build_actual_state, compute_expected_state, diff_states
from tests.harness.reference_orders import compute_delivery_promise_ids, compute_prediction_ids

REPOSITORY_ROOT = str(Path(__file__).absolute().parents[2])
DEFAULT_TIMEOUT_S = 90
FLUSH_BATCH_SIZE = 20_000
SCAN_BATCH_SIZE = 10_000
# Marks the orders that the fault run erases. Whether such an order gets a promise first depends on timing.
ERASED_ORDER_PREFIX = "erased-order-"


def wait_until(get_actual, expected=True, timeout_s=DEFAULT_TIMEOUT_S):
    """Poll until `get_actual()` equals `expected`. Fails with the last difference after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while (actual := get_actual()) != expected and time.monotonic() < deadline_s:
        time.sleep(0.1)
    assert actual == expected, _describe_difference(actual, expected)


def _describe_difference(actual, expected):
    if isinstance(actual, set):
        return f"missing {list(expected - actual)[:5]}, unexpected {list(actual - expected)[:5]}"
    return str(actual)[:2000]


def get_reader_processes(worker):
    return psutil.Process(worker.process.pid).children()


def _choose_key(topic, event, key_strategy, rng):
    if key_strategy == "random":
        return str(rng.random())
    if key_strategy == "ideal" and isinstance(event, dict):
        return event.get(KEY_FIELDS[topic])
    return None


class Deployment:
    """The workers, topics and keys of one prefix. Worker logs go to `directory`, and are printed if a test fails."""

    def __init__(self, kafka, redis_url, prefix, directory, **settings):
        self.options = {
            "kafka": kafka,
            "redis": redis_url,
            "prefix": prefix,
            "metrics": "off",
            "api": "127.0.0.1:0",
        } | settings
        self.settings = Settings(**self.options)
        self.directory = directory
        self.redis = make_redis_client(self.settings)
        self.workers = []
        self._started_worker_count = 0

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        # A killed process writes no coverage data, so under coverage the workers are stopped cleanly, in parallel.
        if "COVERAGE_PROCESS_CONFIG" in os.environ:
            for worker in self.workers:
                worker.process.send_signal(signal.SIGTERM)
            for worker in self.workers:
                worker.stop()
        for worker in self.workers:
            worker.kill()
            if error_type:
                print(f"--- {worker.name}\n{worker.read_log_tail(30)}")

    def build_cli_arguments(self):
        arguments = []
        for name, value in self.options.items():
            arguments += [f"--{name.replace('_', '-')}", str(value)]
        return arguments

    def start_worker(self, faults=None):
        """Start and return a worker process. `faults` has the syntax that `tests.harness.fault_injection` describes."""
        self._started_worker_count += 1
        name = f"worker-{self._started_worker_count}"
        program = ["tests.harness.fault_injection", faults] if faults else ["curbcast"]
        command = [sys.executable, "-m", *program, "worker", *self.build_cli_arguments()]
        environment = os.environ | {"PYTHONPATH": REPOSITORY_ROOT}
        worker = ChildProcess(name, command, self.directory / f"{name}.log", environment)
        self.workers.append(worker)
        return worker

    def make_producer(self, **config):
        return Producer({"bootstrap.servers": self.settings.kafka, "partitioner": "murmur2_random"} | config)

    def create_topics(self):
        ensure_topics(self.settings)

    def create_assigned_topic(self, topic, replica_assignment, config=None):
        """Create `topic` with one partition for each list of node ids in `replica_assignment`."""
        name = self.settings.topic(topic)
        new_topic = NewTopic(name, len(replica_assignment), replica_assignment=replica_assignment, config=config or {})
        admin = make_admin_client(self.settings)
        admin.create_topics([new_topic])[name].result()
        wait_until(lambda: name in admin.list_topics(timeout=60).topics)

    def fetch_end_offsets(self, topics):
        """Return the end offset of each partition of `topics`, by full topic name and partition."""
        bounds = fetch_partition_bounds(self.settings, list(map(self.settings.topic, topics)))
        return {key: end_offset for key, (_, end_offset) in bounds.items()}

    def set_max_message_bytes(self, topic, size):
        entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", self.settings.topic(topic), incremental_configs=[entry])
        admin = make_admin_client(self.settings)
        admin.incremental_alter_configs([resource])[resource].result()

    def send_events(self, events, key_strategy="ideal", producer=None):
        """Publish (topic, event) pairs; an event is a dict, bytes or None. `key_strategy`: ideal, random or none.

        An event's `published_at`, if it has one, becomes the record's Kafka timestamp.
        """
        if producer is None:
            producer = self.make_producer(**{"compression.type": "lz4"})
        rng = random.Random(0)
        delivery_errors = []

        def record_delivery(error, _message):
            if error:
                delivery_errors.append(error)

        for sent_count, (topic, event) in enumerate(events, start=1):
            key = _choose_key(topic, event, key_strategy, rng)
            value = json.dumps(event) if isinstance(event, dict) else event
            timestamp_ms = event.get("published_at", 0) if isinstance(event, dict) else 0
            producer.produce(
                self.settings.topic(topic), value, key, on_delivery=record_delivery, timestamp=timestamp_ms
            )
            if sent_count % FLUSH_BATCH_SIZE == 0:
                producer.flush()
        assert producer.flush(120) == 0
        assert not delivery_errors

    def read_topic(self, topic):
        """Return the decoded JSON values that `topic` holds now."""
        with closing(TopicReader(self.settings, self.settings.topic(topic))) as reader:
            return [json.loads(message.value()) for message in reader.iter_messages()]

    def read_online_values(self, key_type):
        """Return the decoded values of all `<prefix>:<key_type>:*` keys."""
        self.check_workers()
        keys = list(self.redis.scan_iter(self.settings.key(f"{key_type}:*"), SCAN_BATCH_SIZE))
        values = self.redis.mget(keys) if keys else []
        return [json.loads(value) for value in values if value]

    def dump_redis_keys(self):
        """Return the names and contents of all keys of this prefix, as one string."""
        client = self.redis
        read_commands = {
            b"hash": "HGETALL {}",
            b"string": "GET {}",
            b"zset": "ZRANGE {} 0 -1",
            b"list": "LRANGE {} 0 -1",
            b"set": "SMEMBERS {}",
        }
        keys = list(client.scan_iter(self.settings.key("*"), 10_000))
        commands = [
            [key if argument == "{}" else argument for argument in read_commands[client.type(key)].split()]
            for key in keys
        ]
        return repr([(key, client.execute_command(*command)) for key, command in zip(keys, commands, strict=True)])

    def check_workers(self):
        """Fail, and so end any wait, if the newest worker has exited with an error."""
        assert not self.workers or self.workers[-1].process.poll() != 1, self.workers[-1].read_log_tail()

    def read_heartbeats(self):
        self.check_workers()
        return [json.loads(value) for value in self.redis.hvals(self.settings.key("workers"))]

    def get_assigned_shards(self):
        """Return the shards of each running worker that owns any."""
        running_pids = {str(worker.process.pid) for worker in self.workers if worker.process.poll() is None}
        return sorted(
            heartbeat["shards"]
            for heartbeat in self.read_heartbeats()
            if heartbeat["shards"] and heartbeat["worker"].rpartition("-")[2] in running_pids
        )

    def wait_for_queries(self):
        """Wait until every shard's owner answers queries."""

        def get_quote_status():
            self.check_workers()
            try:
                client.quote_order(1, 1, nearest=1)
            except QueryError as error:
                return error.status, error.detail
            return 200

        with Client(self.settings, api="off") as client:
            wait_until(get_quote_status, 200)

    def read_online_state(self, pinged_courier_ids):
        """Return the online store in the shape of `compute_expected_state`."""
        od_counts = {
            (int(key.rpartition(b":")[2]), pair.decode()): int(count)
            for key in self.redis.scan_iter(self.settings.key("od:*"), SCAN_BATCH_SIZE)
            for pair, count in self.redis.hgetall(key).items()
        }
        couriers = self.read_online_values("courier")
        orders = self.read_online_values("order")
        return build_actual_state(couriers, orders, od_counts, pinged_courier_ids)

    def wait_for_end_offsets(self, timeout_s=DEFAULT_TIMEOUT_S):
        """Wait until the consumer group's committed offsets are at the end of the input topics."""
        with closing(make_consumer(self.settings)) as consumer:
            topics = consumer.list_topics(timeout=60).topics
            names = map(self.settings.topic, KEY_FIELDS)
            partitions = [TopicPartition(name, partition) for name in names for partition in topics[name].partitions]
            end_offsets = [consumer.get_watermark_offsets(partition, 60)[1] for partition in partitions]

            def fetch_committed_offsets():
                return [max(0, committed.offset) for committed in consumer.committed(partitions, 60)]

            wait_until(fetch_committed_offsets, end_offsets, timeout_s)

    def wait_for_expected_state(self, events, timeout_s=DEFAULT_TIMEOUT_S):
        """Wait until the online store equals the reference model's state for `events`, and return that state."""
        expected = compute_expected_state(events)
        wait_until(lambda: diff_states(self.read_online_state(expected["positions"]), expected), [], timeout_s)
        return expected

    def read_promise_ids(self, topic="pickup-etas"):
        """Return the set of the promise ids in `topic` for each order id."""
        promise_ids = defaultdict(set)
        for eta in self.read_topic(topic):
            if eta["kind"] == "promise" and not eta["order_id"].startswith(ERASED_ORDER_PREFIX):
                promise_ids[eta["order_id"]].add(eta["id"])
        return dict(promise_ids)

    def assert_no_data_loss(self, events, timeout_s=DEFAULT_TIMEOUT_S):
        """Assert the reference model's state for `events`, each order's promise ids, and a trip ETA per request."""
        self.wait_for_expected_state(events, timeout_s)
        request_ids = {
            event["request_id"] for topic, event in events if topic == "ride-requests" and "dest_lat" in event
        }
        wait_until(lambda: {eta["request_id"] for eta in self.read_topic("trip-etas")}, request_ids, timeout_s)
        wait_until(self.read_promise_ids, compute_prediction_ids(events), timeout_s)
        if self.settings.is_predicted("delivery-eta"):
            wait_until(lambda: self.read_promise_ids("delivery-etas"), compute_delivery_promise_ids(events), timeout_s)

    def assert_expected_etas(self, events, watermark_ms):
        """Assert the reference model's promises and timer updates for `events`, at the watermark `watermark_ms`."""

        def find_violations():
            etas = self.read_topic("pickup-etas")
            orders = self.read_online_values("order")
            timer_violations = find_wrong_timer_updates(events, etas, orders, watermark_ms, self.settings.refresh_ms)
            return find_wrong_promises(events, etas) + timer_violations

        wait_until(find_violations, [])
