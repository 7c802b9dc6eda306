import json
import time
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from curbcast.client import (
    BadRecord,
    Client,
    CurbcastError,
    KafkaUnavailable,
    OrderEvent,
    PickupEta,
    Ping,
    Report,
    RideEvent,
    TripEta,
)
from curbcast.client.predictions import RecordDeduplicator
from curbcast.local.broker import BuiltInBroker
from curbcast.schemas.settings import DAY, HOUR
from curbcast.streams.kafka.topic_reader import TopicReader
from tests.client.samples import NOW_MS, make_pickup_eta, produce_records


@pytest.fixture
def client(kafka, prefix):
    with Client(kafka=kafka, prefix=prefix) as client:
        yield client


def read_topic_messages(client, name):
    with closing(TopicReader(client.settings, client.settings.topic(name))) as reader:
        return list(reader.iter_messages())


def test_each_event_is_sent_to_its_topic_with_its_key(client):
    events = {
        "courier-pings": (Ping("c1", NOW_MS, 52.5, 13.4), b"c1"),
        "order-events": (OrderEvent("assigned", "o1", NOW_MS, "c1", 52.5, 13.4), b"o1"),
        "ride-requests": (RideEvent("r1", NOW_MS, origin_zone="a", dest_zone="b"), b"r1"),
        "parking-reports": (Report("p1", NOW_MS, 52.5, 13.4, "easy"), b"p1"),
    }
    assert client.publish(event for event, _ in events.values()) == 4
    for name, (event, key) in events.items():
        [message] = read_topic_messages(client, name)
        assert (message.key(), msgspec.json.decode(message.value(), type=type(event))) == (key, event)


def test_pings_are_partitioned_with_java_murmur2(client):
    # The hashes are those of Kafka's own UtilsTest; the built-in broker makes four partitions.
    hashes = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536, "abc": 479470107}
    client.publish(Ping(courier_id, NOW_MS, 52.5, 13.4) for courier_id in hashes)
    partitions = {
        message.key().decode(): message.partition() for message in read_topic_messages(client, "courier-pings")
    }
    assert partitions == {courier_id: (value & 0x7FFFFFFF) % 4 for courier_id, value in hashes.items()}


def test_ids_times_and_numpy_scalars_are_normalized(client):
    client.publish(Ping(17, datetime.fromtimestamp(NOW_MS / 1000, UTC), np.float64(52.5), np.float32(13.5)))
    [message] = read_topic_messages(client, "courier-pings")
    assert (message.key(), json.loads(message.value())) == (
        b"17",
        {"courier_id": "17", "ts": NOW_MS, "lat": 52.5, "lng": 13.5},
    )


@pytest.mark.parametrize(
    ("event", "expected_text"),
    [
        (Ping("c1", NOW_MS, 95.0, 13.4), "lat"),
        (Ping("c1", NOW_MS, float("nan"), 13.4), "lat"),
        (Ping("", NOW_MS, 52.5, 13.4), "courier_id"),
        (Ping("c1", int(time.time() * 1000) + 86_400_000, 52.5, 13.4), "ahead"),
        (Ping("c1", NOW_MS, object(), 13.4), "object"),
        (Report("p1", NOW_MS, 52.5, 13.4, "maybe"), "answer"),
        ({"courier_id": "c1"}, "an event is a Ping"),
    ],
)
def test_invalid_event_raises_and_only_earlier_events_are_sent(client, event, expected_text):
    with pytest.raises(BadRecord, match=f"event 1 .*{expected_text}"):
        client.publish([Ping("first", NOW_MS, 52.5, 13.4), event, Ping("last", NOW_MS, 52.5, 13.4)])
    assert [message.key() for message in read_topic_messages(client, "courier-pings")] == [b"first"]


def test_failed_delivery_raises(prefix):
    with BuiltInBroker() as broker:
        client = Client(kafka=broker.address, prefix=prefix, kafka_options={"message.timeout.ms": 1500})
        client.publish(Ping("c1", NOW_MS, 52.5, 13.4), wait=False)
        client.flush()
    with pytest.raises(KafkaUnavailable, match="did not accept"):
        client.publish(Ping("c1", NOW_MS + 1, 52.5, 13.4))


def test_client_rejects_mapping_and_unknown_setting():
    with pytest.raises(CurbcastError, match="mapping"):
        Client(mapping="lade-pickup").publish(Ping("c1", NOW_MS, 52.5, 13.4))
    with pytest.raises(CurbcastError, match="kafak"):
        Client(kafak="x")


def test_duplicate_ids_keep_the_first_record(client):
    produce_records(
        client.settings,
        "pickup-etas",
        [
            make_pickup_eta("a", eta_s=1),
            make_pickup_eta("b"),
            None,
            make_pickup_eta("a", eta_s=2),
            make_pickup_eta("c"),
        ],
    )
    with client.predictions(PickupEta, from_beginning=True, follow=False) as etas:
        assert [(eta.id, eta.eta_s) for eta in etas] == [("a", 1), ("b", 300), ("c", 300)]


def test_start_offsets_are_fixed_before_iteration(client):
    produce_records(client.settings, "pickup-etas", [make_pickup_eta("old")])
    with client.predictions(PickupEta, idle_s=30) as etas:
        produce_records(client.settings, "pickup-etas", [make_pickup_eta("new")])
        assert next(etas).id == "new"


def test_iteration_ends_after_idle_timeout(client):
    with client.predictions(TripEta, idle_s=0.1) as etas:
        assert list(etas) == []


def test_topic_created_later_is_read_from_the_beginning(apache_kafka, prefix):
    with Client(kafka=apache_kafka, prefix=prefix) as client, client.predictions(PickupEta, idle_s=60) as etas:
        produce_records(client.settings, "pickup-etas", [make_pickup_eta("a"), make_pickup_eta("b")])
        assert [next(etas).id, next(etas).id] == ["a", "b"]


def test_undecodable_record_raises_without_losing_predictions(client):
    produce_records(client.settings, "pickup-etas", [make_pickup_eta("a"), b"not json", make_pickup_eta("b")])
    received_ids = []
    with client.predictions(PickupEta, from_beginning=True, follow=False) as etas:
        with pytest.raises(CurbcastError, match="offset 1"):
            for eta in etas:
                received_ids.append(eta.id)
        received_ids += [eta.id for eta in etas]
    assert received_ids == ["a", "b"]


def test_deduplicator_evicts_ids_beyond_its_capacity():
    deduplicator = RecordDeduplicator(capacity=2)
    is_new = [deduplicator.add_if_new(make_pickup_eta(prediction_id)) for prediction_id in "ababcba"]
    assert is_new == [True, True, False, False, True, False, True]


def test_deduplicator_distinguishes_orders_that_share_a_prediction_id():
    deduplicator = RecordDeduplicator(capacity=2)
    eta = make_pickup_eta("promise:a")
    offsets_ms = [0, HOUR, 32 * DAY, 32 * DAY, -HOUR, -2 * HOUR, 32 * DAY, 0]
    is_new = [deduplicator.add_if_new(replace(eta, ts=eta.ts + offset_ms)) for offset_ms in offsets_ms]
    assert is_new == [True, False, True, False, False, True, False, True]
