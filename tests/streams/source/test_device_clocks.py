"""Pings from devices whose clock is wrong, from the reader through the engine."""

import json
import random

import pytest

from curbcast.schemas.batch import EventBatch
from curbcast.schemas.events import ORDERS_TOPIC, PINGS_TOPIC, OrderEvent, Ping
from curbcast.schemas.settings import DAY, HOUR, MINUTE, SECOND, WEEK, Settings
from curbcast.streams.source.event_time_merger import EventTimeMerger
from curbcast.streams.source.reader import SourceReader
from tests.harness.engine_harness import EngineHarness
from tests.schemas.helpers import parse_iso_ms
from tests.streams.source.test_reader import NOW_MS, SETTINGS, StubFetcher, iter_input_batches, make_buffers

ROLLOVER_MS = 1024 * WEEK


def make_ping(courier_id, ts, lat=52.5):
    return {"courier_id": courier_id, "ts": ts, "lat": lat, "lng": 13.4}


def make_reader(records, clock, seed=0, topic=PINGS_TOPIC, resumed_at_ms=0, settings=SETTINGS):
    """Return a reader of one partition with `records`, which are (Kafka timestamp, event) pairs."""
    logs = {(SETTINGS.topic(topic), 0): {index: json.dumps(event).encode() for index, (_, event) in enumerate(records)}}
    timestamps_by_offset = {index: timestamp_ms for index, (timestamp_ms, _) in enumerate(records)}
    (buffer,) = make_buffers(logs)
    buffer.resumed_at_ms = resumed_at_ms
    merger = EventTimeMerger([buffer], interval_ms=HOUR, watermark_ms=0, max_event_time_ms=0)
    return SourceReader(settings, StubFetcher(logs, random.Random(seed), timestamps_by_offset), merger, {}, clock)


def read_positions(records, now_ms=NOW_MS, **options):
    """Return each courier's final (ts, lat), the reasons of the rejected records, and the number of corrections."""
    harness = EngineHarness(task_names=[])
    reader = make_reader(records, lambda: now_ms, **options)
    batches = [batch for _ in range(30) for batch in iter_input_batches(reader)]
    for batch in batches:
        harness.process_batch(EventBatch(batch.build_pings(), [], batch.read_position.watermark_ms))
    table = harness.context.fleet.positions
    positions = {courier_id: (table[courier_id].ts, table[courier_id].lat) for courier_id in table.slots_by_key}
    reasons = [reason for batch in batches for _, reason in batch.rejected_records]
    return positions, reasons, sum(batch.corrected_ping_count for batch in batches)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("read_delay_ms", [0, 5 * MINUTE, 3 * HOUR])
def test_positions_do_not_depend_on_batches_or_on_time_of_reading(seed, read_delay_ms):
    published_at_ms = NOW_MS - 2 * SECOND
    pings = [
        make_ping("glitch", published_at_ms + 9 * MINUTE, lat=52.501),
        make_ping("glitch", published_at_ms - 5 * SECOND),
        make_ping("fast", published_at_ms + 5 * MINUTE, lat=52.501),
        make_ping("fast", published_at_ms + 5 * MINUTE + 3 * SECOND),
        make_ping("slightly fast", published_at_ms + 20 * SECOND),
        make_ping("rollover", published_at_ms - ROLLOVER_MS),
        make_ping("future", published_at_ms + HOUR),
    ]
    random.Random(seed).shuffle(pings)
    records = [(published_at_ms, ping) for ping in pings]
    positions, reasons, corrected_count = read_positions(records, NOW_MS + read_delay_ms, seed=seed)
    assert positions == {
        "glitch": (published_at_ms - 5 * SECOND, 52.5),
        "fast": (published_at_ms - MINUTE + 505, 52.5),
        "slightly fast": (published_at_ms + 20 * SECOND, 52.5),
    }
    assert sorted(("max_future" in reason, "rollover" in reason) for reason in reasons) == [
        (False, True),
        (True, False),
    ]
    assert corrected_count == 3


@pytest.mark.parametrize("record_timestamp_ms", [-1, NOW_MS + 9 * MINUTE])
def test_wall_clock_replaces_unusable_kafka_timestamp(record_timestamp_ms):
    positions, _, _ = read_positions([(record_timestamp_ms, make_ping("c", NOW_MS + 9 * MINUTE))])
    assert positions == {"c": (NOW_MS - MINUTE + 900, 52.5)}


def test_slow_producer_clock_does_not_change_live_ping():
    positions, _, _ = read_positions([(NOW_MS - HOUR, make_ping("c", NOW_MS))], resumed_at_ms=NOW_MS)
    assert positions == {"c": (NOW_MS, 52.5)}


@pytest.mark.parametrize("age_ms", [30 * DAY, ROLLOVER_MS - DAY])
def test_history_keeps_its_times(age_ms):
    assert read_positions([(NOW_MS, make_ping("c", NOW_MS - age_ms))]) == ({"c": (NOW_MS - age_ms, 52.5)}, [], 0)


def test_event_from_fast_clock_does_not_advance_disconnected_watermark():
    clock_ms = NOW_MS
    event = {"type": "picked_up", "order_id": "a", "ts": NOW_MS + 9 * MINUTE}
    reader = make_reader([(NOW_MS - MINUTE, event)], lambda: clock_ms, topic=ORDERS_TOPIC)
    assert list(iter_input_batches(reader))[-1].read_position.watermark_ms == NOW_MS - SECOND
    clock_ms += 5 * MINUTE
    assert reader.read_batch(0, is_connected=False).read_position.watermark_ms <= NOW_MS + 1


@pytest.mark.parametrize(("age_ms", "has_position"), [(400 * DAY, True), (15 * 365 * DAY, False)])
def test_only_ping_from_reset_clock_is_not_first_position(age_ms, has_position):
    harness = EngineHarness(task_names=[])
    harness.process_events([OrderEvent("assigned", "a", NOW_MS, "assigned", 52.5, 13.4)])
    harness.process_events([Ping(courier_id, NOW_MS - age_ms, 52.5, 13.4) for courier_id in ("assigned", "new")])
    assert set(harness.online_keys.get("positions", ())) == ({"assigned", "new"} if has_position else set())
    assert harness.diagnostic_counts["pings from a reset clock"] == (0 if has_position else 2)


@pytest.mark.parametrize("read_delay_ms", [2 * SECOND, DAY])
def test_local_time_in_repeated_hour_follows_kafka_timestamp(read_delay_ms):
    local_time = "2024-10-27T02:30:00"
    expected = {"first": parse_iso_ms(f"{local_time}+02:00"), "second": parse_iso_ms(f"{local_time}+01:00")}
    records = [(ts + SECOND, make_ping(courier_id, local_time)) for courier_id, ts in expected.items()]
    settings = Settings(timezone="Europe/Berlin")
    positions, _, _ = read_positions(records, expected["second"] + read_delay_ms, settings=settings)
    assert {courier_id: ts for courier_id, (ts, _) in positions.items()} == expected
