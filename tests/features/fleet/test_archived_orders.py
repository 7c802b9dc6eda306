"""Finished orders and rides behave the same in the archive as in the hot tier."""

import random
from compression import zstd

import msgspec
import pytest

from curbcast.features.fleet.rows import Order
from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.features.state.tiered_table import TieredTable
from curbcast.schemas.batch import ReplayMode
from curbcast.schemas.events import OrderEvent, RideEvent
from curbcast.schemas.settings import DAY, HOUR, MINUTE
from tests.features.fleet.test_order_outputs import START_MS, TASK_NAMES, create_workers, make_assignment, make_event
from tests.harness.engine_harness import EngineHarness, InMemoryStore
from tests.harness.order_generator import generate_order_events

TIERED_TABLE_NAMES = ("orders", "quotes", "rides")


def generate_events(rng):
    """Return orders and rides of one day, of which some events arrive hours late or again."""

    def sample_location(_, prefix):
        return {f"{prefix}lat": 52.5 + rng.random() / 100, f"{prefix}lng": 13.4}

    courier_ids = [f"c{index}" for index in range(4)]
    events = []
    for index in range(25):
        order_events = generate_order_events(rng, f"o{index}", START_MS, START_MS + DAY, courier_ids, sample_location)
        events += [msgspec.convert(event, OrderEvent) for event in order_events]
        ts = START_MS + rng.randrange(DAY)
        for request_ms in (ts, ts - MINUTE):
            events.append(RideEvent(f"r{index}", request_ms, "requested", 52.5, 13.4, 52.6, 13.5))
        events.append(RideEvent(f"r{index}", ts + 10 * MINUTE, rng.choice(("completed", "cancelled"))))
    return sorted(events + events[::4], key=lambda event: event.ts + rng.choice((0, 0, 0, 5 * HOUR)))


def run_scenario(events):
    """Return everything observable after each step, and the names of the tables that archived a row."""
    harness = EngineHarness([*TASK_NAMES, "trip-eta"])
    observations = []
    archiving_table_names = set()
    for index, event in enumerate(events):
        harness.process_events([event])
        archiving_table_names.update(name for name in TIERED_TABLE_NAMES if harness.tables[name].archive)
        if index == len(events) // 2:
            harness.restart_engine()
            harness.process_events(events[:index], watermark_ms=0, replay_mode=ReplayMode.EMIT_ONLY)
            harness.erase_courier("c1", event.ts)
        observations.append({key: value for key, value in harness.online_keys.items() if key.startswith("order:")})
    for hour in range(36, 100, 4):
        harness.process_events(watermark_ms=START_MS + hour * HOUR)
        observations.append(sorted(harness.online_keys))
    return [observations, harness.predictions, harness.diagnostic_counts], archiving_table_names


def archive_finished_rows(*harnesses):
    for harness in harnesses:
        harness.process_events(watermark_ms=START_MS + 3 * HOUR)
        assert not harness.tables["orders"] and not harness.tables["quotes"]


def rewrite_missing_keys(harness):
    """Restart the worker of `harness`, and let it check its `order:` keys."""
    harness.restart_engine()
    for key in harness.engine.list_document_keys():
        if key not in harness.online_keys:
            assert harness.engine.schedule_key_rewrite(key)
    harness.write_checkpoint()


@pytest.mark.parametrize("seed", range(2))
def test_outputs_equal_those_without_an_archive(seed, monkeypatch):
    events = generate_events(random.Random(seed))
    outputs, archiving_table_names = run_scenario(events)
    assert archiving_table_names == set(TIERED_TABLE_NAMES)
    original_init = TieredTable.__init__

    def init_without_archiving(table, name, row_type, get_index_values, _is_finished, **options):
        original_init(table, name, row_type, get_index_values, lambda *_: False, **options)

    monkeypatch.setattr(TieredTable, "__init__", init_without_archiving)
    assert run_scenario(events) == (outputs, set())


def test_erasure_removes_the_courier_from_stored_pages():
    harness = EngineHarness(TASK_NAMES)
    events = [make_assignment(0, "gone"), make_assignment(1, "kept"), make_event("delivered", MINUTE)]
    events += [make_assignment(0, "gone", "own"), OrderEvent("delivered", "own", START_MS + MINUTE)]
    harness.process_events(events)
    archive_finished_rows(harness)

    def read_stored_state():
        harness.restart_engine()
        pages = [page for name in ("orders", "quotes") for page in harness.tables[name].archive.values()]
        assert pages
        return repr([zstd.decompress(page.compressed_columns) for page in pages])

    assert "gone" in read_stored_state()
    harness.erase_courier("gone", START_MS + DAY)
    harness.process_events(watermark_ms=START_MS + 9 * HOUR)
    assert "gone" not in read_stored_state() + repr([harness.store.rows, harness.online_keys])
    assert harness.read_json("order:o")["courier_id"] == "kept"


@pytest.mark.parametrize("step", [1, -1])
def test_evicted_key_of_archived_order_gets_the_parts_of_both_workers(step):
    workers = create_workers(2)
    for worker in workers:
        events = [make_assignment(0, "c0"), make_assignment(1000, "c1"), make_event("delivered", 2000)]
        worker.process_in_arrival_order(events)
    archive_finished_rows(*workers)
    expected = workers[0].read_json("order:o")
    assert expected["promise"] and expected["latest"]
    del workers[0].online_keys["order:o"]
    for worker in workers[::step]:
        rewrite_missing_keys(worker)
        assert not worker.tables["quotes"]
    assert workers[0].read_json("order:o") == expected


def test_rows_of_state_format_1_are_archived_whole():
    order_fields = ["o", START_MS, "c", START_MS - 9, START_MS - 9, 52.5, 13.4, *[None] * 8, START_MS, None, None, "c"]
    eta = {"ts": START_MS - 9, "eta_s": 60.0, "low_s": 30.0, "high_s": 90.0, "model": "fallback"}
    store = InMemoryStore()
    store.watermark_ms = START_MS
    store.rows["orders"][BROADCAST_SCOPE, "o"] = msgspec.msgpack.encode(order_fields)
    store.rows["quotes"][0, "o"] = msgspec.msgpack.encode([0, START_MS, "c", START_MS - 9, True, eta, eta, "delivered"])
    harness = EngineHarness(TASK_NAMES, store=store)
    harness.write_checkpoint()
    archive_finished_rows(harness)
    assert not store.rows["orders"] and not store.rows["quotes"]
    store.online_keys.clear()
    rewrite_missing_keys(harness)
    assert harness.context.fleet.orders["o"] == msgspec.convert(order_fields, Order)
    assert harness.read_json("order:o")["status"] == "delivered"
    assert harness.read_json("order:o")["promise"] == eta | {"late_probability": None}
