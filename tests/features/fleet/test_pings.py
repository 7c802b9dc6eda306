"""The ping path: acceptance rules, routing, the ranges that listeners receive, and per-courier arrays."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec import msgpack

from curbcast.features.fleet.courier_table import CourierTable
from curbcast.features.fleet.positions import PositionTable
from curbcast.features.fleet.rows import CourierPosition
from curbcast.features.listeners import OrderOutputListener, PingListener
from curbcast.features.operator import Operator
from curbcast.features.state.array_table import RowLayout
from curbcast.features.state.ownership import ShardOwnership
from curbcast.features.traffic.speed_sampling import SAMPLE_START_LAYOUT
from curbcast.schemas.batch import EventBatch, build_envelope
from curbcast.schemas.events import OrderEvent, Ping, RideEvent
from curbcast.schemas.internal import RelayedPings
from curbcast.schemas.ping_columns import PingColumns, build_ping_columns
from curbcast.schemas.settings import DAY, HOUR, MINUTE, SECOND
from curbcast.streams.checkpoint.format_2.ping_state import convert_position, convert_speed_sample_start
from tests.harness.engine_harness import EngineHarness

START_MS = 1_717_398_000_000
LAYOUT = RowLayout((("value", "<i8", 0),))


class RangeRecorder(Operator, PingListener, OrderOutputListener):
    name = "range-recorder"

    def __init__(self, context):
        super().__init__(context)
        self.calls = []

    def on_pings(self, pings, start, end):
        courier_ids = self.context.fleet.positions.keys
        self.calls.append([(courier_ids[ping["slot"]], ping["ts"] - START_MS) for ping in pings[start:end]])

    def emit_on_order(self, transition):
        self.calls.append("order")


def start_harness(**options):
    harness = EngineHarness([], configure_engine=lambda engine: engine.context.get_operator(RangeRecorder), **options)
    return harness, harness.context.get_operator(RangeRecorder)


def make_ping(courier_id, offset_ms, lat=52.5):
    return Ping(courier_id, START_MS + offset_ms, lat, 13.4)


def create_tables():
    positions = PositionTable(HOUR, on_expiry=lambda *_: None)
    return positions, CourierTable("values", LAYOUT, positions, ttl_ms=HOUR)


def list_stored_rows(table):
    _, changed_rows = table.take_changes()
    return [pair for rows in changed_rows.values() for pair in zip(rows[::2], rows[1::2], strict=True)]


@pytest.mark.parametrize("reads_orders", [True, False])
def test_ranges_end_at_order_events_and_ticks_but_not_at_ride_events(reads_orders):
    harness, recorder = start_harness()
    recorder.reads_orders = reads_orders
    pings = [make_ping("c", offset_ms) for offset_ms in (1, 2, 3, 4, MINUTE)]
    ride = RideEvent(request_id="r", ts=START_MS + 3, origin_zone="a", dest_zone="b")
    harness.process_events([*pings, ride, OrderEvent("assigned", "o", START_MS + 2, "c", 52.5, 13.4)])
    first_minute = [("c", 1), ("c", 2), ("c", 3), ("c", 4)]
    expected = [first_minute[:2], "order", first_minute[2:]] if reads_orders else ["order", first_minute]
    assert recorder.calls == [*expected, [("c", MINUTE)]]


def test_listeners_receive_only_accepted_pings():
    harness, recorder = start_harness()
    harness.process_events([make_ping("c", 5 * SECOND)])
    no_fix_pings = [Ping(courier_id, START_MS + 6 * SECOND, 0, 0) for courier_id in ("c", "new")]
    jumps = [make_ping("c", 7 * SECOND, lat=53.5), make_ping("c", 8 * SECOND, lat=53.5)]
    harness.process_events([make_ping("c", SECOND), make_ping("c", 5 * SECOND), *no_fix_pings, *jumps])
    assert recorder.calls == [[("c", 5 * SECOND)], [("c", 8 * SECOND)]]
    assert harness.diagnostic_counts == {"pings without a fix": 2, "impossible jumps": 1}
    assert "new" not in harness.context.fleet.positions


def test_misrouted_pings_are_returned_by_shard_also_when_relayed():
    harness, recorder = start_harness(ownership=ShardOwnership(frozenset({0}), 3, int))
    pings = [make_ping(str(index % 3), index + 1) for index in range(6)]
    relayed_pings = [make_ping("0", 10), make_ping("2", 11)]
    outputs = harness.process_events([*pings, RelayedPings(START_MS + 11, relayed_pings)])
    assert outputs.misrouted_pings == {1: pings[1::3], 2: [*pings[2::3], relayed_pings[1]]}
    assert recorder.calls == [[("0", 1), ("0", 4)], [("0", 10)]]


def test_cached_routes_survive_expiry_erasure_and_slot_reuse():
    rng = random.Random(1)
    pings = [make_ping(f"c{rng.randrange(150)}", index * MINUTE + 1, 52 + index / 1e5) for index in range(600)]
    columns = build_ping_columns(pings)
    harnesses = [start_harness(keep_couriers="1h", keep_orders="1h") for _ in range(2)]
    for start in range(0, len(pings), 50):
        end_ms = pings[start + 49].ts
        assignment = build_envelope(OrderEvent("assigned", f"o{start}", end_ms - 20 * MINUTE, f"d{start}", 52.5, 13.4))
        shared_ids = PingColumns(columns.rows[start : start + 50], columns.courier_ids)
        own_ids = build_ping_columns(pings[start : start + 50])
        erased_id = rng.choice(columns.courier_ids)
        for (harness, _), batch_pings in zip(harnesses, (shared_ids, own_ids), strict=True):
            harness.process_batch(EventBatch(batch_pings, [assignment], end_ms))
            harness.erase_courier(erased_id, end_ms + DAY)
    (cached_harness, cached), (_, uncached) = harnesses
    assert cached_harness.diagnostic_counts["expired tracks"] > 100
    assert cached.calls == uncached.calls
    received = Counter(ping for call in cached.calls if call != "order" for ping in call)
    assert 500 < len(received) < len(pings)
    assert received <= Counter((ping.courier_id, ping.ts - START_MS) for ping in pings)


def test_courier_state_grows_with_positions_and_is_reset_with_them():
    positions, table = create_tables()
    array = positions.create_array(np.int32(-1))
    for index in range(200):
        slot = positions.add_row(f"c{index}", START_MS, shard=index % 2)
        array.rows[slot] = index
        table.add_row(f"c{index}", START_MS)
    assert len(list_stored_rows(table)) == 200
    table.remove_row("c2")
    freed_slot = positions.remove_row("c1")
    assert positions.add_row("new", START_MS, shard=0) == freed_slot
    assert array.rows[:3].tolist() == [0, -1, 2]
    assert "new" not in table
    assert table.take_changes() == ({(1, "c1"), (0, "c2")}, {})


@pytest.mark.parametrize("loads_positions_first", [True, False])
def test_courier_table_loads_in_either_order_and_drops_orphans(loads_positions_first):
    positions, table = create_tables()
    for value, courier_id in enumerate(["orphan", "a", "b"]):
        positions.add_row(courier_id, START_MS, shard=3)
        table.rows["value"][table.add_row(courier_id, START_MS)] = value
    loaded_positions, loaded_table = create_tables()
    loads = [(loaded_positions, list_stored_rows(positions)[:0:-1]), (loaded_table, list_stored_rows(table))]
    for target, rows in loads if loads_positions_first else loads[::-1]:
        target.load_rows(rows)
    assert [loaded_table.rows["value"][loaded_positions.slots_by_key[key]] for key in "ab"] == [1, 2]
    assert loaded_table.take_changes() == ({(3, "orphan")}, {})


def test_format_1_rows_are_converted():
    positions = PositionTable(HOUR, on_expiry=lambda *_: None)
    sample_starts = CourierTable("speed-anchors", SAMPLE_START_LAYOUT, positions, ttl_ms=HOUR)
    format_1_rows = {"moved": [2, 5, 9, 52.5, 13.4, 77, [10, 1.5, 2]], "idle": [1, 5, 0, 999.0, 999.0, 0, None]}
    positions.load_rows((key, convert_position(key, msgpack.encode(row))) for key, row in format_1_rows.items())
    sample_starts.load_rows([("moved", convert_speed_sample_start("moved", msgpack.encode([2, 8, 52.5, 13.4, True])))])
    assert positions["moved"] == CourierPosition(shard=2, updated_at_ms=9, ts=9, lat=52.5, lng=13.4)
    assert positions["idle"] == CourierPosition(shard=1, updated_at_ms=5, ts=0, lat=999.0, lng=999.0)
    assert positions.rows[["unconfirmed_ms", "unconfirmed_lat"]][:2].tolist() == [(10, 1.5), (0, 0.0)]
    assert sample_starts.rows[["shard", "updated_at_ms", "lat", "lng", "is_paused"]].item(0) == (2, 8, 52.5, 13.4, True)
