"""No operator or task changes a row without the change reaching the checkpoint."""

import random
from dataclasses import replace
from itertools import batched
from typing import TypeAliasType, get_args, get_type_hints

import msgspec

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.features.bootstrap import Bootstrap
from curbcast.features.state.ownership import ShardOwnership
from curbcast.features.state.table import StateTable, is_mutable_type
from curbcast.models.runtime.loader import ModelLoader
from curbcast.schemas.batch import ReplayMode
from curbcast.schemas.events import MAX_ZONES, Ping, RideEvent
from curbcast.schemas.settings import DAY, HOUR, Settings
from curbcast.simulator.city_map import write_zones
from curbcast.simulator.simulation import simulate_events
from curbcast.streams.seeding import compute_seeds
from tests.features.views.helpers import build_settings, format_view
from tests.harness.engine_harness import EngineHarness, build_batch

SCENARIO = replace(
    DEMO_SCENARIO, start=DEMO_SCENARIO.start + 11 * HOUR, days=0.4, couriers=40, ping_s=30, rides_per_day=4000
)
OWNERSHIP = ShardOwnership(frozenset({0, 1, 2}), 3, lambda key: sum(key.encode()) % 3)
VIEWS = format_view("waits", "orders", "duration_s", event="picked_up", key="place_id") + format_view(
    "latitudes", "pings", "lat", key="zone", step="5m"
)


def encode_rows(table):
    """Return the rows in memory as a checkpoint would store them, without using the table's change tracking."""
    rows_by_scope = table.encode_rows()
    return {(scope, key): row for scope, rows in rows_by_scope.items() for key, row in batched(rows, 2, strict=True)}


def assert_rows_equal(table_name, stored_rows, expected_rows):
    assert stored_rows.keys() == expected_rows.keys(), table_name
    for key, stored_row in stored_rows.items():
        # A restore turns an integer in a float field into a float, which changes the bytes but not the value.
        if stored_row != expected_rows[key]:
            assert msgspec.msgpack.decode(stored_row) == msgspec.msgpack.decode(expected_rows[key]), table_name


def find_mutable_types(annotation):
    """Return the types within `annotation` whose values can be changed in place."""
    if isinstance(annotation, TypeAliasType):
        return find_mutable_types(annotation.__value__)
    if is_mutable_type(annotation):
        return [annotation]
    is_struct = isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)
    parts = get_type_hints(annotation).values() if is_struct else get_args(annotation)
    return [mutable_type for part in parts if part is not annotation for mutable_type in find_mutable_types(part)]


def test_stored_rows_equal_memory_after_every_checkpoint(tmp_path, monkeypatch):
    rng = random.Random(SCENARIO.seed)
    zones_path = str(write_zones(SCENARIO, tmp_path / "zones.geojson"))
    settings = {"zones": zones_path, "keep_orders": "1h", "keep_requests": "1h", **build_settings(VIEWS)}
    models = ModelLoader(Settings(models=str(DEMO_MODELS_DIRECTORY), **settings)).load_models()
    assert all(deployed_models.active for deployed_models in models.values())
    models["trip-eta"].active.bootstrap = Bootstrap(SCENARIO.start + HOUR, seeds=[])
    harness = EngineHarness(ownership=OWNERSHIP, models=models, **settings)
    used_tables = set()

    def assert_store_equals_memory():
        for name, table in harness.tables.items():
            assert_rows_equal(name, harness.store.rows[name], encode_rows(table))
            if table:
                used_tables.add(name)

    events = list(simulate_events(SCENARIO))
    for seed_record in compute_seeds([build_batch(events[:2000])], Settings(**settings)).seeds:
        harness.engine.apply_seed(seed_record)
    # The first checkpoint publishes the seeded intervals, and so empties their table.
    used_tables.update(name for name, table in harness.tables.items() if table)
    for batch_index, batch_events in enumerate(batched(events, 1000, strict=False)):
        harness.process_events(batch_events)
        assert_store_equals_memory()
        # A restart begins a new drift window, so later ones would leave the drift tables empty.
        if batch_index in (3, 7):
            harness.restart_engine()
            harness.process_events(batch_events, replay_mode=ReplayMode.EMIT_ONLY)
            assert_store_equals_memory()
        if batch_index in (5, 30):
            harness.erase_courier(rng.choice(sorted(harness.tables["tracks"].slots_by_key)), batch_events[-1].ts)
            assert_store_equals_memory()
    harness.restart_engine()
    harness.write_checkpoint()
    assert_store_equals_memory()
    harness.process_events([Ping("last", events[-1].ts + 40 * DAY, 52.5, 13.4)])
    assert_store_equals_memory()
    # Only a stream without a zones file can exceed the zone limit.
    monkeypatch.setattr("curbcast.features.demand.overflow.MAX_OVERFLOW_ROWS", 20)
    harness = EngineHarness(ownership=OWNERSHIP)
    for hour in range(3):
        ts = SCENARIO.start + hour * HOUR
        zone_ids = [f"z{index}" for index in range(hour * 100, hour * 100 + MAX_ZONES + 100)]
        harness.process_events(
            [RideEvent(request_id=f"{hour}-{zone}", ts=ts, origin_zone=zone, dest_zone=zone) for zone in zone_ids]
        )
        assert_store_equals_memory()
    assert set(harness.tables) - used_tables == set()


def test_rows_of_state_tables_are_deeply_immutable():
    tables = [table for table in EngineHarness().tables.values() if isinstance(table, StateTable)]
    assert tables
    assert {table.name: types for table in tables if (types := find_mutable_types(table.row_type))} == {}
    assert find_mutable_types(tuple[int, list[int] | None]) == [list[int]]
