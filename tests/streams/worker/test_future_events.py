"""An event that was rejected by `max_future` stays rejected after the wall clock has reached it."""

import json
from base64 import b64encode

import polars as pl
import pytest

from curbcast.cli import main
from curbcast.schemas.settings import HOUR, MINUTE
from curbcast.streams.kafka.future_rejections import FutureRejections, format_future_event_reason
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from tests.harness.deployment import Deployment, wait_until


@pytest.fixture
def deployment(kafka, redis_url, prefix, tmp_path):
    with Deployment(kafka, redis_url, prefix, tmp_path) as deployment:
        deployment.create_topics()
        yield deployment


def encode_assignment(order_id, ts):
    event = {"type": "assigned", "order_id": order_id, "courier_id": "c", "ts": ts, "lat": 52.5, "lng": 13.4}
    return json.dumps(event).encode()


def send_record(deployment, topic, value, timestamp_ms):
    producer = deployment.make_producer()
    producer.produce(deployment.settings.topic(topic), value, partition=0, timestamp=timestamp_ms)
    assert producer.flush(60) == 0


def send_dead_letter(deployment, offset, value, timestamp_ms):
    letter = {
        "topic": deployment.settings.topic("order-events"),
        "partition": 0,
        "offset": offset,
        "reason": format_future_event_reason(deployment.settings),
        "value_base64": b64encode(value).decode(),
    }
    send_record(deployment, "dead-letters", json.dumps(letter), timestamp_ms)


def read_order_ids(deployment):
    deployment.wait_for_end_offsets()
    return sorted(order["order_id"] for order in deployment.read_online_values("order"))


def run_command(deployment, *arguments):
    assert main([*arguments, *deployment.build_cli_arguments()]) == 0


def test_rebuild_and_export_repeat_rejection(deployment, tmp_path):
    # The producer's clock is fast, so the Kafka timestamp does not reveal the skew.
    future_ms = get_wall_clock_ms() + 30 * MINUTE
    send_record(deployment, "order-events", encode_assignment("future", future_ms), future_ms)
    send_record(deployment, "order-events", encode_assignment("valid", future_ms - HOUR), future_ms - HOUR)
    worker = deployment.start_worker()
    assert read_order_ids(deployment) == ["valid"]
    worker.stop(60)

    # A larger limit has the same effect as a later wall clock.
    deployment.options["max_future"] = "1h"
    run_command(deployment, "export", "--out", str(tmp_path / "export"))
    assert pl.read_parquet(tmp_path / "export/orders/*.parquet")["order_id"].to_list() == ["valid"]
    run_command(deployment, "recover", "--rebuild")
    deployment.start_worker()
    wait_until(lambda: "valid" in read_order_ids(deployment))
    assert read_order_ids(deployment) == ["valid"]
    run_command(deployment, "dead-letters", "--replay")
    wait_until(lambda: read_order_ids(deployment), ["future", "valid"])


def test_rejection_is_repeated_without_group_offsets(deployment):
    now_ms = get_wall_clock_ms()
    for order_id in ("rejected", "old-record-timestamp", "reused-offset"):
        send_record(deployment, "order-events", encode_assignment(order_id, now_ms), now_ms - HOUR)
    send_dead_letter(deployment, 0, encode_assignment("rejected", now_ms), now_ms - HOUR)
    send_dead_letter(deployment, 2, encode_assignment("truncated", now_ms), now_ms - HOUR)
    deployment.start_worker()
    assert read_order_ids(deployment) == ["old-record-timestamp", "reused-offset"]


@pytest.mark.parametrize(("minutes_ahead", "expected_indexes"), [([0, 20, 30], {1, 2}), ([0, 10], {1})])
def test_only_future_events_of_record_stay_rejected(deployment, minutes_ahead, expected_indexes):
    rejected_at_ms = get_wall_clock_ms() - HOUR
    send_dead_letter(deployment, 0, b"value", rejected_at_ms)
    send_dead_letter(deployment, 0, b"value", rejected_at_ms + HOUR)
    times_ms = [rejected_at_ms + minutes * MINUTE for minutes in minutes_ahead]
    rejections = FutureRejections(deployment.settings, get_wall_clock_ms)
    key = (deployment.settings.topic("order-events"), 0)
    assert rejections.find_rejected_indexes(key, times_ms, [0] * len(times_ms), lambda _: b"value") == expected_indexes
