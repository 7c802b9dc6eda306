"""Which events a view counts, and how its state is bounded, erased, seeded, backfilled and removed."""

import math
from itertools import permutations

import h3
import numpy as np
import pytest
import shapely
from msgspec.structs import replace

from curbcast.features.demand.h3_locator import H3Locator
from curbcast.features.demand.zone_file import ZoneGeometry
from curbcast.features.demand.zone_locator import ZoneLocator
from curbcast.features.fleet.rows import Order
from curbcast.features.views import backfill, cell_store, distinct_sampling
from curbcast.features.views.catalog import ViewCatalog
from curbcast.features.views.task_features import select_aggregations
from curbcast.schemas.events import OrderEvent, Ping, RideEvent
from curbcast.schemas.settings import HOUR, MINUTE, Settings
from curbcast.streams.seeding import compute_seeds
from tests.features.views.helpers import (
    START_MS,
    STORE_VIEW,
    build_assignment,
    build_settings,
    format_view,
    get_views,
    read_values,
    start_harness,
)
from tests.harness.engine_harness import EngineHarness, build_batch

ORDER = Order("query", 0, "c1", lat=40.7, lng=-74.0, place_id="p1")
COURIER_VIEWS = "\n".join(
    [
        format_view("waits", "orders", "duration_s", event="picked_up", key="courier_id"),
        format_view("speeds", "pings", "speed_mps", key="courier_id"),
        '[views.latest]\nsource = "orders"',
        'aggregations = [{ name = "courier", function = "last", field = "courier_id", window = "1h" }]',
    ]
)


def build_assignments(start_minute, end_minute):
    """Return one assignment at the store for each half minute, with one item."""
    times = range(START_MS + start_minute * MINUTE, START_MS + end_minute * MINUTE, MINUTE // 2)
    return [build_assignment(f"o{ts}", ts, item_count=1.0) for ts in times]


def read_order_count(harness, minute):
    return read_values(harness, ORDER, START_MS + minute * MINUTE)["store.orders"]


def list_filling_features(harness, minute):
    return get_views(harness).list_filling_features(START_MS + minute * MINUTE)


def count_stored_rows(harness):
    return sum(len(rows) for name, rows in harness.store.rows.items() if name.startswith("view-"))


def test_reassignment_counts_but_a_repeat_does_not_in_any_arrival_order():
    events = [
        build_assignment("o", START_MS, "c1", item_count=1.0),
        build_assignment("o", START_MS + 1000, "c1", item_count=10.0),
        build_assignment("o", START_MS + 2000, "c2", item_count=100.0),
        OrderEvent("picked_up", "o", START_MS + 9000),
    ]
    for arrivals in permutations(events):
        harness = start_harness(STORE_VIEW + COURIER_VIEWS)
        harness.process_in_arrival_order(arrivals)
        harness.restart_engine()
        values = read_values(harness, ORDER, START_MS + MINUTE)
        assert (values["store.orders"], values["store.items"], values["waits.count"]) == (2, 101, 0)
        values = read_values(harness, replace(ORDER, courier_id="c2"), START_MS + MINUTE)
        assert [values[f"waits.{name}"] for name in ("count", "mean", "max", "quantile")] == [1, 7, 7, 7]


def test_earlier_request_with_the_same_id_replaces_the_counted_one():
    events = [
        RideEvent("r", START_MS + 5000, origin_zone="a", dest_zone="b"),
        RideEvent("r", START_MS, origin_zone="c", dest_zone="b"),
        RideEvent("r", START_MS + 20_000, "completed"),
    ]
    for arrivals in permutations(events):
        harness = start_harness(format_view("trips", "trips", "duration_s", event="completed", key="zone"))
        harness.process_in_arrival_order(arrivals)
        assert [read_values(harness, request, START_MS + MINUTE)["trips.sum"] for request in events[:2]] == [0, 20]


def test_late_request_does_not_see_later_steps_and_a_missing_key_gives_missing_values():
    harness = start_harness(STORE_VIEW)
    harness.process_events(build_assignments(0, 25))
    assert read_order_count(harness, 17) == 2 * 16
    assert math.isnan(read_values(harness, replace(ORDER, place_id=None), START_MS)["store.orders"])


def test_models_get_the_views_whose_key_they_have():
    text = STORE_VIEW + format_view("area", "pings", "speed_mps", key="zone") + 'models = ["trip-eta"]'
    definitions = start_harness(text).context.definitions
    for task_name, view_name in (("pickup-eta", "store"), ("trip-eta", "area")):
        assert {item.view_name for item in select_aggregations(definitions, task_name)} == {view_name}


def test_online_key_slides_without_events_and_is_deleted_with_its_cells():
    harness = start_harness(STORE_VIEW)
    harness.process_events(build_assignments(0, 2))
    for minute, count in ((15, 4), (16, 2), (17, 0)):
        harness.process_events([], START_MS + minute * MINUTE)
        assert harness.read_json("features:store", "p1") == {"orders": count, "items": count, "couriers": min(count, 1)}
    harness.process_events([], START_MS + HOUR)
    assert "features:store" not in harness.online_keys
    assert not harness.store.rows["view-cells"]


def test_lost_online_key_is_rewritten():
    harness = start_harness(STORE_VIEW)
    harness.process_events(build_assignments(0, 2))
    expected_hash = harness.online_keys.pop("features:store")
    assert harness.engine.schedule_key_rewrite("features:store")
    harness.write_checkpoint()
    assert harness.online_keys["features:store"] == expected_hash


def test_state_of_a_key_and_its_checkpoints_stay_bounded():
    harness = start_harness(STORE_VIEW)
    for minute in range(0, 600, 10):
        harness.process_events(
            [replace(event, courier_id=event.order_id) for event in build_assignments(minute, minute + 10)]
        )
        # For the retention and the expiry interval: two cells and two couriers a minute.
        assert len(harness.store.rows["view-cells"]) <= 4 * (30 + 15 + 1)
    harness.process_events(build_assignments(600, 601)[:1])
    assert harness.written_bytes["view-cells"] < 250


def test_keys_past_the_limit_are_counted_and_existing_keys_continue(monkeypatch):
    monkeypatch.setattr(cell_store, "MAX_KEYS_PER_ACCUMULATOR", 2)
    harness = start_harness(STORE_VIEW)
    places = ["p1", "p2", "p3", "p1"]
    harness.process_events([build_assignment(f"o{i}", START_MS + i, place_id=place) for i, place in enumerate(places)])
    assert harness.online_keys["features:store"].keys() == {"p1", "p2"}
    assert read_order_count(harness, 1) == 2
    assert harness.diagnostic_counts["view updates past the limit on keys or cells"] == 2


def test_large_distinct_count_is_sampled_and_stays_within_two_percent():
    text = '[views.city]\nsource = "pings"\naggregations = [\n'
    text += '{ name = "values", function = "distinct_count", field = "speed_mps", window = "10m", step = "1m" }]'
    harness = start_harness(text)
    views = get_views(harness)
    value_count = 5 * distinct_sampling.MAX_EXACT_DISTINCT_COUNT
    batch = build_batch([Ping("c1", START_MS, 40.7, -74.0)], START_MS + 10 * MINUTE)
    rows = batch.pings.rows.repeat(value_count)
    rows["ts"] += np.arange(value_count) * 3
    rows["speed_mps"] = np.arange(value_count)
    harness.process_batch(replace(batch, pings=replace(batch.pings, rows=rows)), checkpoint=False)
    harness.process_events([], START_MS + 10 * MINUTE, checkpoint=False)
    assert len(views.store.find_cells(lambda accumulator: accumulator.is_relayed)) < value_count / 2
    for minute in (0, 4, 7):
        expected_count = np.count_nonzero(rows["ts"] >= START_MS + minute * MINUTE)
        actual_count = read_values(harness, ORDER, START_MS + (10 + minute) * MINUTE)["city.values"]
        assert actual_count == pytest.approx(expected_count, rel=0.02)


def test_erasure_leaves_no_trace_of_the_courier():
    harness = start_harness(STORE_VIEW + COURIER_VIEWS)
    for offset_ms, courier_id in ((0, "kept-courier"), (5 * MINUTE, "erased-courier")):
        ts = START_MS + offset_ms
        order_id = f"o{offset_ms}"
        events = [build_assignment(order_id, ts, courier_id), OrderEvent("picked_up", order_id, ts + 1)]
        harness.process_events([*events, Ping(courier_id, ts, 40.7, -74.0, 3.0)])
    assert harness.read_json("features:latest", "*") == {"courier": "erased-courier"}
    harness.erase_courier("erased-courier", START_MS + HOUR)
    assert "erased-courier" not in repr((harness.store.rows["view-cells"], harness.store.rows["view-shard-cells"]))
    assert "erased-courier" not in repr(harness.online_keys)
    assert harness.online_keys["features:speeds"].keys() == {"kept-courier"}
    assert harness.read_json("features:store", "p1") == {"orders": 2, "items": 0, "couriers": 1}


@pytest.mark.parametrize("is_seeded_first", [True, False])
def test_seed_counts_nothing_twice_and_has_no_courier_id(is_seeded_first):
    text = STORE_VIEW + COURIER_VIEWS + "\n" + format_view("area", "pings", "speed_mps", step="1m")

    def build_events(start_minute, end_minute):
        assignments = build_assignments(start_minute, end_minute)
        return assignments + [Ping("c1", event.ts, 40.7, -74.0, 1.0) for event in assignments]

    history = [replace(event, courier_id="secret") for event in build_events(0, 10)]
    seeds = compute_seeds([build_batch(history)], Settings(**build_settings(text))).seeds
    assert not any(b"secret" in seed.payload for seed in seeds)
    harness = start_harness(text)
    harness.apply_seeds(seeds if is_seeded_first else [])
    harness.restart_engine()
    harness.process_events(build_events(5, 12))
    harness.apply_seeds(seeds * 2)
    harness.restart_engine()
    values = read_values(harness, ORDER, START_MS + 12 * MINUTE)
    assert (values["store.orders"], values["store.items"], values["area.count"]) == (24, 24, 20)


def test_added_view_is_not_full_until_its_window_has_passed_or_a_seed_covers_it():
    harness = EngineHarness([])
    harness.process_events(build_assignments(0, 30))
    harness.restart_engine(**build_settings(STORE_VIEW))
    assert list_filling_features(harness, 44) == {"store.orders", "store.items", "store.couriers"}
    assert not list_filling_features(harness, 45)
    harness.apply_seeds(compute_seeds([build_batch(build_assignments(0, 30))], harness.context.settings).seeds)
    assert list_filling_features(harness, 30) == {"store.couriers"}
    assert not list_filling_features(start_harness(STORE_VIEW), 0)


def test_interrupted_backfill_adds_nothing_twice(monkeypatch):
    monkeypatch.setattr(backfill, "_CELLS_PER_CHUNK", 1)
    history = [replace(event, place_id=f"p{index % 3}") for index, event in enumerate(build_assignments(0, 12))]
    history_harness = start_harness(STORE_VIEW)
    history_harness.process_events(history[:-1])
    harness = EngineHarness([])
    harness.process_events(history[:-1])
    harness.restart_engine(**build_settings(STORE_VIEW))
    harness.process_events(history[-1:])
    chunk_count = 0
    while coverages := harness.context.get_operator(ViewCatalog).list_pending_backfills():
        backfill.merge_chunk(
            get_views(harness), next(backfill.export_chunks(get_views(history_harness), coverages[0], 0))
        )
        harness.write_checkpoint()
        harness.restart_engine()
        chunk_count += 1
    assert chunk_count == 3 * (3 + 1)
    assert not list_filling_features(harness, 12)
    for place_id in ("p0", "p1", "p2"):
        assert harness.read_json("features:store", place_id) == {"orders": 8, "items": 8, "couriers": 1}


def test_changed_and_removed_views_lose_only_their_own_state():
    harness = start_harness(STORE_VIEW + COURIER_VIEWS)
    harness.process_events([*build_assignments(0, 5), Ping("c1", START_MS, 40.7, -74.0, 3.0)])
    harness.restart_engine(**build_settings(STORE_VIEW.replace('"sum"', '"max"').replace('"orders", f', '"total", f')))
    harness.write_checkpoint()
    assert [key for key in harness.online_keys if key.startswith("features:")] == ["features:store"]
    assert harness.read_json("features:store", "p1") == {"total": 10, "items": 1, "couriers": 1}
    assert not list_filling_features(harness, 5)
    assert not harness.store.rows["view-shard-cells"]
    harness.restart_engine(features=None, features_text=None)
    harness.write_checkpoint()
    assert "features:store" not in harness.online_keys
    assert count_stored_rows(harness) == 0


def test_zones_of_many_points_equal_those_of_single_points():
    rng = np.random.default_rng(0)
    lats = rng.uniform(40.69, 40.73, 5000)
    lngs = rng.uniform(-74.02, -73.98, 5000)
    points = list(zip(lats.tolist(), lngs.tolist(), strict=True))
    cells, indexes = H3Locator(7).find_cells(lats, lngs)
    assert [cells[index] for index in indexes] == [h3.latlng_to_cell(*point, 7) for point in points]
    shapes = {"a": shapely.Point(-74.0, 40.71).buffer(0.01), "b": shapely.Point(-73.995, 40.712).buffer(0.01)}
    locator = ZoneLocator({name: ZoneGeometry(shape, name, {}) for name, shape in shapes.items()})
    zone_ids = [("a", "b", "")[index] for index in locator.find_zone_indexes(lats, lngs)]
    assert zone_ids == [locator.find_zone(*point) for point in points]
