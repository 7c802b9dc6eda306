"""Compares the engine with the reference model under random batch sizes, duplicates, crashes and rebalances.

Redis is real. Kafka is replaced by lists, so that a seed decides every interleaving.
"""

import json
import random
from collections import defaultdict
from itertools import batched
from unittest.mock import Mock

import msgspec
import pytest

from curbcast.features.demand import zone_selection, zones
from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.schemas.events import INPUT_TOPICS, ORDERS_TOPIC, PINGS_TOPIC, RIDES_TOPIC
from curbcast.schemas.internal import CITY_RELAY_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.streams.checkpoint import redis_store
from curbcast.streams.checkpoint.contents import Checkpoint
from curbcast.streams.checkpoint.offset_tracker import OffsetTracker
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore, WorkerFenced
from curbcast.streams.checkpoint.retained_state import load_replica
from curbcast.streams.checkpoint.rollback import RollbackReplay
from curbcast.streams.checkpoint.state_deletion import delete_state
from curbcast.streams.checkpoint.state_metadata import StateMetadata, StoredTopicMetadata, build_immutable_metadata
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.partitioning import build_shard_ownership
from curbcast.streams.kafka.records import RecordBatch, encode_msgpack
from curbcast.streams.kafka.sink import build_relay_records
from curbcast.streams.kafka.topics import TopicInfo
from curbcast.streams.source.event_chunk import EventChunk
from curbcast.streams.source.event_time_merger import EventTimeMerger
from curbcast.streams.source.input_batch import InputBatch
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS
from curbcast.streams.source.poison_records import PoisonRecordTracker
from curbcast.streams.worker import state_restore
from curbcast.streams.worker.batch_processor import BatchProcessor
from curbcast.streams.worker.state_restore import restore_engine, retain_engine_state
from curbcast.streams.worker.stats import WorkerStats
from tests.harness.deployment import Deployment
from tests.harness.event_generator import HOUR, START_MS, generate_events
from tests.harness.reference_model import compute_expected_state, diff_states
from tests.harness.reference_orders import compute_prediction_ids

SHARD_COUNT = 3
DURATION_HOURS = 4
# The generator's garbage destinations exceed this.
ZONE_LIMIT = 10
NOW_MS = START_MS + 1000 * HOUR
CHECKPOINT_PROBABILITY = 0.4
CRASH_PROBABILITY = 0.1
TOPIC_KINDS = {
    PINGS_TOPIC: PINGS_TOPIC,
    PING_RELAY_TOPIC: PING_RELAY_TOPIC,
    CITY_RELAY_TOPIC: CITY_RELAY_TOPIC,
    ORDERS_TOPIC: BROADCAST_EVENTS,
    RIDES_TOPIC: BROADCAST_EVENTS,
}
STATE_METADATA = StateMetadata(
    shard_count=SHARD_COUNT,
    topics={topic: TopicInfo(id="", partition_count=SHARD_COUNT) for topic in TOPIC_KINDS},
    stored_topics={topic: StoredTopicMetadata(id="", origins=[]) for topic in TOPIC_KINDS},
)


class InMemoryBroker:
    def __init__(self):
        # By topic and partition.
        self.events = defaultdict(list)
        # By topic.
        self.predictions = defaultdict(list)

    def append_event(self, topic, partition, event):
        self.events[topic, partition].append(event)


class BufferingSink:
    """Keeps outputs in `unsent_outputs` until they are flushed, so that a crash can lose any number of them."""

    def __init__(self, broker):
        self.unsent_outputs = []
        self._broker = broker

    def publish_predictions(self, topic, predictions):
        """Do nothing: the outputs that `publish_relay_records` gets include the predictions."""

    def publish_relay_records(self, outputs):
        self.unsent_outputs.append(outputs)

    def flush_outputs(self, count=None):
        """Deliver the first `count` outputs, by default all, and discard the rest."""
        for outputs in self.unsent_outputs[:count]:
            for topic, predictions in outputs.predictions.items():
                self._broker.predictions[topic] += predictions
            for shard, pings in outputs.misrouted_pings.items():
                for record in build_relay_records(pings):
                    self._broker.append_event(PING_RELAY_TOPIC, shard, record)
            for update in outputs.broadcast_updates:
                self._broker.append_event(CITY_RELAY_TOPIC, 0, update)
        self.unsent_outputs = []


class InProcessWorker:
    def __init__(self, settings, shards, broker, retained_state=None):
        self.broker = broker
        self.interner = CourierInterner()
        self.shards = shards
        self.sink = BufferingSink(broker)
        self.store = RedisCheckpointStore(settings)
        self.engine = Engine(settings, build_shard_ownership(shards, SHARD_COUNT))
        stored_offsets = restore_engine(self.engine, self.store, retained_state)
        assert not self.store.incomplete_keys
        self.offset_tracker = OffsetTracker(STATE_METADATA, TOPIC_KINDS, shards, stored_offsets)
        position = self.offset_tracker.get_start_position()
        self.merger = EventTimeMerger(
            self.offset_tracker.partition_buffers, HOUR, position.watermark_ms, position.max_event_time_ms
        )
        rollback_replay = RollbackReplay(self.engine, TOPIC_KINDS, {}, 0, on_progress=lambda: None)
        self.processor = BatchProcessor(
            self.engine, self.offset_tracker, rollback_replay, self.sink, PoisonRecordTracker(), WorkerStats()
        )

    def process_next_batch(self, rng):
        for buffer in self.merger.partition_buffers:
            self._fetch_events(buffer, max_count=rng.choice((0, 1, 3, 20, 200)))
        slices = self.merger.release_events(NOW_MS, is_connected=True)
        batch = InputBatch(self.merger.get_read_position())
        batch.add_slices(slices, self.interner, include_ping_records=False)
        self.processor.process_batch(msgspec.msgpack.decode(encode_msgpack(batch), type=InputBatch), {})

    def write_checkpoint(self):
        self.processor.flush_pending_predictions({})
        self.sink.flush_outputs()
        position = self.merger.get_read_position()
        offsets = self.offset_tracker.build_checkpoint_offsets(position, self.engine.context.watermark_ms)
        checkpoint = Checkpoint(self.engine.collect_online_store_updates(), offsets)
        checkpoint.collect_table_changes(self.engine.context.tables.values())
        self.store.write_checkpoint(checkpoint)

    def retain_state(self):
        """Write the final checkpoint before a rebalance, and return what the worker keeps."""
        self.write_checkpoint()
        return retain_engine_state(self.engine, self.store, self.offset_tracker, self.merger.get_read_position())

    def is_caught_up(self):
        return not self.merger.is_catching_up and all(
            buffer.first_unreleased_offset == len(self.broker.events[buffer.key])
            for buffer in self.merger.partition_buffers
        )

    def _fetch_events(self, buffer, max_count):
        log = self.broker.events[buffer.key]
        first_offset = buffer.next_offset
        if events := log[first_offset : first_offset + max_count]:
            buffer.next_offset += len(events)
            packed_nulls = encode_msgpack([None] * len(events))
            records = RecordBatch(
                *buffer.key,
                next_offset=buffer.next_offset,
                end_offset=0,
                first_offset=first_offset,
                record_count=len(events),
                packed_values=packed_nulls,
                packed_keys=packed_nulls,
            )
            max_event_time_ms = max(event.ts for event in events)
            chunk = EventChunk(records, events, records.offsets)
            if buffer.topic_kind == PINGS_TOPIC:
                chunk.events = self.interner.pack_pings(events)
                chunk.courier_ids = self.interner.courier_ids
            self.merger.add_events(buffer, chunk, max_event_time_ms, published_at_ms=0)
        buffer.is_at_end = buffer.next_offset == len(log)


def reassign_shards(rng, settings, broker, retained_states=()):
    """Start workers with random shards. Each takes one of `retained_states`, while there are any."""
    shards_by_owner = defaultdict(list)
    for shard in range(SHARD_COUNT):
        shards_by_owner[rng.randrange(SHARD_COUNT)].append(shard)
    states = iter(retained_states)
    return [
        InProcessWorker(settings, shards, broker, next(states, None)) for _, shards in sorted(shards_by_owner.items())
    ]


def preload_replica(settings):
    return load_replica(Engine(settings).context.tables, RedisCheckpointStore(settings), on_progress=lambda: None)


def rebalance_workers(rng, settings, broker, workers):
    """Have a worker join `workers`, and reassign the shards. Some workers may be left without any."""
    retained_states = [preload_replica(settings)]
    rng.choice(workers).process_next_batch(rng)
    retained_states += [worker.retain_state() for worker in workers]
    rng.shuffle(retained_states)
    return reassign_shards(rng, settings, broker, retained_states)


def run_workers_with_crashes(rng, settings, broker, rebalance_probability):
    workers = reassign_shards(rng, settings, broker)
    while not all(worker.is_caught_up() and not worker.sink.unsent_outputs for worker in workers):
        active_worker = rng.choice(workers)
        sample = rng.random()
        active_worker.process_next_batch(rng)
        if sample < CHECKPOINT_PROBABILITY:
            active_worker.write_checkpoint()
        elif sample < CHECKPOINT_PROBABILITY + CRASH_PROBABILITY and not active_worker.is_caught_up():
            for worker in workers:
                worker.sink.flush_outputs(rng.randrange(len(worker.sink.unsent_outputs) + 1))
            workers = reassign_shards(rng, settings, broker)
        elif sample > 1 - rebalance_probability and not active_worker.is_caught_up():
            workers = rebalance_workers(rng, settings, broker, workers)
        for worker in workers:
            if worker.is_caught_up():
                worker.write_checkpoint()


@pytest.fixture
def deployment(redis_url, prefix, tmp_path, monkeypatch):
    """A deployment with an empty state and no Kafka."""
    # A restore would collect and freeze the heap of the whole test session.
    monkeypatch.setattr(state_restore, "gc", Mock())
    deployment = Deployment("unused", redis_url, prefix, tmp_path)
    deployment.redis.hset(f"{prefix}:state:layout", mapping=build_immutable_metadata(deployment.settings, SHARD_COUNT))
    return deployment


@pytest.mark.parametrize(
    ("seed", "rebalance_probability"), [*((seed, 0) for seed in range(15, 30)), *((seed, 0.3) for seed in range(5))]
)
def test_state_and_prediction_ids_match_reference_model(seed, rebalance_probability, deployment, monkeypatch):
    for module in (zones, zone_selection):
        monkeypatch.setattr(module, "MAX_ZONES", ZONE_LIMIT)
    rng = random.Random(seed)
    broker = InMemoryBroker()
    events = generate_events(seed, 900, courier_count=12, duration_hours=DURATION_HOURS, ping_fraction=0.3)
    for topic, event in events:
        decoded_event = msgspec.json.decode(json.dumps(event), type=INPUT_TOPICS[topic])
        broker.append_event(topic, rng.randrange(SHARD_COUNT), decoded_event)
    run_workers_with_crashes(rng, deployment.settings, broker, rebalance_probability)

    expected = compute_expected_state(events)
    predictions = broker.predictions
    assert not diff_states(deployment.read_online_state(expected["positions"]), expected)
    promise_ids = {eta.id for eta in predictions["pickup-etas"] if eta.kind == "promise"}
    assert promise_ids == set().union(*compute_prediction_ids(events).values())
    assert all(order["promise"] for order in deployment.read_online_values("order"))
    parking_ids = {record.id for record in predictions["parking-difficulty"]}
    assert parking_ids == set().union(*compute_prediction_ids(events, "parking").values())
    request_ids = {event["request_id"] for _, event in events if "request_id" in event}
    assert {eta.request_id for eta in predictions["trip-etas"]} == request_ids
    first_interval_by_zone = {}
    for interval_start, pair in sorted(expected["od"]):
        origin_zone, _, _ = pair.partition("|")
        first_interval_by_zone.setdefault(origin_zone, interval_start)
    interval_starts = [START_MS + hour * HOUR for hour in range(1, DURATION_HOURS + 1)]
    assert {(record.origin_zone, record.interval_start) for record in predictions["od-demand"]} == {
        (zone, start)
        for zone, first_start in first_interval_by_zone.items()
        for start in interval_starts
        if start > first_start
    }


@pytest.mark.parametrize("is_truncation_stored", [False, True])
def test_resent_request_is_emitted_if_only_the_leader_had_read_it_before_a_truncation(is_truncation_stored, deployment):
    broker = InMemoryBroker()
    requests = [event for topic, event in generate_events(0, 300, ping_fraction=0.3) if "dest_lat" in event]
    for request in requests:
        broker.append_event(RIDES_TOPIC, 0, msgspec.convert(request, INPUT_TOPICS[RIDES_TOPIC]))
    rng = random.Random(0)

    def run_worker(shards):
        worker = InProcessWorker(deployment.settings, shards, broker)
        while not worker.is_caught_up():
            worker.process_next_batch(rng)
        worker.write_checkpoint()
        return worker.store

    store = run_worker([0])
    expected_od_counts = deployment.read_online_state([])["od"]
    # The log loses every record, and the producer sends them again.
    for scope, stored in store.decode_all_offsets().items():
        stored.offsets = {}
        stored.reemit_until_ms = stored.newest if is_truncation_stored else 0
        store.redis.hset(store.offsets_key, scope, msgspec.json.encode(stored))
    run_worker([0, 1, 2])
    emitted_ids = {eta.request_id for eta in broker.predictions["trip-etas"]}
    assert (emitted_ids == {request["request_id"] for request in requests}) == is_truncation_stored
    assert deployment.read_online_state([])["od"] == expected_od_counts


def test_fenced_worker_cannot_write(deployment):
    broker = InMemoryBroker()
    for topic, event in generate_events(0, 100):
        broker.append_event(topic, 0, msgspec.convert(event, INPUT_TOPICS[topic]))
    zombie = InProcessWorker(deployment.settings, [0, 1, 2], broker)
    InProcessWorker(deployment.settings, [1], broker)
    rng = random.Random(0)
    while not zombie.is_caught_up():
        zombie.process_next_batch(rng)
    with pytest.raises(WorkerFenced):
        zombie.write_checkpoint()
    assert not deployment.read_online_values("courier")


def start_caught_up_worker(settings, shards):
    broker = InMemoryBroker()
    for topic, event in generate_events(0, 300, courier_count=12, ping_fraction=0.3):
        broker.append_event(topic, 0, msgspec.convert(event, INPUT_TOPICS[topic]))
    worker = InProcessWorker(settings, shards, broker)
    rng = random.Random(0)
    while not worker.is_caught_up():
        worker.process_next_batch(rng)
    return worker


def encode_tables(worker):
    """Return all rows after one more decoding, which turns an integer in a float field into a float."""
    copies = Engine(worker.engine.context.settings, worker.engine.context.ownership).context.tables
    for name, table in worker.engine.context.tables.items():
        for keys_and_rows in table.encode_rows().values():
            copies[name].load_rows(batched(keys_and_rows, 2, strict=True))
    return {
        (name, scope, key): row
        for name, table in copies.items()
        for scope, keys_and_rows in table.encode_rows().items()
        for key, row in batched(keys_and_rows, 2, strict=True)
    }


@pytest.fixture
def loaded_scopes(monkeypatch):
    """The scopes whose tables the latest restore has read from Redis, as they are named in the keys."""
    scopes = set()
    scan_hashes = redis_store.scan_hashes

    def record_scopes(connection, keys, *arguments):
        scopes.clear()
        scopes.update(key.split(":")[2] for key in keys)
        return scan_hashes(connection, keys, *arguments)

    monkeypatch.setattr(redis_store, "scan_hashes", record_scopes)
    return scopes


@pytest.mark.parametrize(
    ("assignments", "expected_scopes"),
    [([[0, 1]], set()), ([[0], [0, 1]], {"1"}), ([[1], [2]], {"2"}), ([[2], [0, 2]], {"city", "0"})],
)
def test_rebalance_loads_only_gained_scopes_and_equals_a_full_restore(
    deployment, loaded_scopes, assignments, expected_scopes
):
    settings = deployment.settings
    worker = start_caught_up_worker(settings, [0, 1, 2])
    for shards in assignments:
        worker = InProcessWorker(settings, shards, worker.broker, worker.retain_state())
    assert loaded_scopes == expected_scopes
    actual_rows = encode_tables(worker)
    assert {scope for _, scope, _ in actual_rows} == {BROADCAST_SCOPE, *shards}
    assert actual_rows == encode_tables(InProcessWorker(settings, shards, worker.broker))


@pytest.mark.parametrize(("has_leader_written", "expected_scopes"), [(False, {"0"}), (True, {"city", "0"})])
def test_new_leader_keeps_preloaded_replica_only_if_unchanged(
    deployment, loaded_scopes, has_leader_written, expected_scopes
):
    leader = start_caught_up_worker(deployment.settings, [0, 1, 2])
    retained_state = preload_replica(deployment.settings)
    if has_leader_written:
        leader.write_checkpoint()
    InProcessWorker(deployment.settings, [0], leader.broker, retained_state)
    assert loaded_scopes == expected_scopes


@pytest.mark.parametrize("fault", ["fenced", "rebuilt", "outdated"])
def test_retained_state_is_discarded_after_a_fault(deployment, loaded_scopes, fault):
    settings = deployment.settings
    worker = start_caught_up_worker(settings, [0, 1])
    retained_state = worker.retain_state()
    shards = [1, 2] if fault == "fenced" else [2]
    if fault == "fenced":
        RedisCheckpointStore(settings).fence_shards([1])
    elif fault == "rebuilt":
        delete_state(settings, worker.store)
        deployment.redis.hset(worker.store.metadata_key, mapping=build_immutable_metadata(settings, SHARD_COUNT))
    else:
        retained_state.created_at_s -= 3600
    InProcessWorker(settings, shards, worker.broker, retained_state)
    assert loaded_scopes == {"city", *map(str, shards)}
