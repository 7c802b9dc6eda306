"""Order quotes and the search for the nearest couriers, on an engine in the test's process."""

from dataclasses import replace
from random import Random

import msgspec
import pytest

from curbcast.demo.scenario import DEMO_SCENARIO
from curbcast.features.geo import compute_distance_m
from curbcast.models.order_eta import order_quotes
from curbcast.schemas.events import OrderEvent, Ping, RideEvent
from curbcast.schemas.queries import ExplanationQuery, QueryError, TripQuoteQuery
from curbcast.schemas.settings import HOUR, MINUTE
from curbcast.simulator.simulation import simulate_events
from curbcast.streams.query_runner import QueryRunner
from tests.harness.engine_harness import EngineHarness
from tests.harness.engine_state import capture_state
from tests.models.pickup.helpers import LAT, LNG, START_MS, make_assigned_event, make_outcome_event, make_ping
from tests.streams.query.helpers import assert_quote_equals_record, quote_order

SCENARIO = replace(
    DEMO_SCENARIO, start=DEMO_SCENARIO.start + 11 * HOUR, days=2 / 24, couriers=10, ping_s=20, rides_per_day=2000
)
TASK_NAMES = ["pickup-eta", "delivery-eta"]


def split_at_assignments(events):
    """Yield each assignment with the events since the previous one."""
    earlier_events = []
    for event in events:
        if isinstance(event, OrderEvent) and event.type == "assigned":
            yield earlier_events, event
            earlier_events = []
        else:
            earlier_events.append(event)


@pytest.mark.parametrize("has_models", [True, False])
def test_quotes_equal_promises_and_change_no_state_or_later_prediction(demo_models, has_models):
    models = demo_models if has_models else {}
    harness = EngineHarness(models=models)
    unqueried = EngineHarness(models=models)
    # A model builds some constants at its first use.
    lat, lng = SCENARIO.center
    first_events = [
        OrderEvent("assigned", "o", SCENARIO.start, "c", lat, lng, dropoff_lat=lat, dropoff_lng=lng),
        RideEvent("r", SCENARIO.start, "requested", lat, lng, lat + 0.01, lng),
    ]
    EngineHarness(models=models).process_events(first_events)
    loaded_count = 0
    for earlier_events, assignment in split_at_assignments(simulate_events(SCENARIO)):
        for each in (harness, unqueried):
            each.process_events(earlier_events, assignment.ts)
        state = capture_state(harness)
        quote = quote_order(harness, assignment, ["unknown", assignment.courier_id])[assignment.courier_id]
        far_assignment = msgspec.structs.replace(assignment, ts=assignment.ts + HOUR, lat=1.0, courier_lat=None)
        quote_order(harness, far_assignment, nearest=5)
        quote_order(harness, far_assignment, [assignment.courier_id])
        runner = QueryRunner(harness.engine)
        runner.run_query(TripQuoteQuery(RideEvent("quote", assignment.ts + HOUR, "requested", 1, 2, 1.1, 2)), models)
        for order in harness.context.fleet.get_open_orders(assignment.courier_id)[:1]:
            runner.run_query(ExplanationQuery(order.order_id, "delivery-eta", assignment.ts), models)
            loaded_count += 1
        assert capture_state(harness) == state
        predictions = harness.process_events([assignment]).predictions
        unqueried.process_events([assignment])
        for eta, topic in ((quote.pickup, "pickup-etas"), (quote.delivery, "delivery-etas")):
            (promise,) = (record for record in predictions[topic] if record.kind == "promise")
            assert_quote_equals_record(eta, promise)
        assert (quote.pickup.model != "fallback") == has_models
    assert loaded_count > 10
    assert harness.predictions == unqueried.predictions
    assert harness.store.rows == unqueried.store.rows


def test_unknown_courier_is_quoted_as_their_first_assignment():
    harness = EngineHarness(TASK_NAMES)
    harness.process_events([make_ping(0, 900, "other")])
    assignment = make_assigned_event("o", 1, "new")
    quote = quote_order(harness, assignment, ["new"])["new"]
    assert "new" not in harness.context.fleet.positions
    assert (quote.delivery, quote.added_delay_s) == (None, 0)
    assert_quote_equals_record(quote.pickup, *harness.process_events([assignment]).predictions["pickup-etas"])


def test_added_delay_is_the_change_in_the_other_orders_pickups_and_deliveries():
    dropoff = {"dropoff_lat": LAT + 0.01, "dropoff_lng": LNG}
    harness = EngineHarness(TASK_NAMES)
    harness.process_events(
        [
            make_assigned_event("carried", 0, **dropoff),
            make_assigned_event("quote", 1, metres=300, **dropoff),
            make_outcome_event("picked_up", "carried", 100),
            make_ping(110, 4000),
        ]
    )
    assignment = make_assigned_event("new", 120, metres=2000, **dropoff)

    def sum_other_etas_s():
        keys = [("carried", "delivery-eta"), ("quote", "delivery-eta"), ("quote", "pickup-eta")]
        results = [QueryRunner(harness.engine).run_query(ExplanationQuery(*key, assignment.ts), {}) for key in keys]
        return sum(msgspec.json.decode(result.body)["eta_s"] for result in results)

    added_delay_s = quote_order(harness, assignment, ["c"])["c"].added_delay_s
    before_s = sum_other_etas_s()
    harness.process_events([assignment])
    assert added_delay_s > 100
    assert added_delay_s == pytest.approx(sum_other_etas_s() - before_s)


def test_order_that_the_new_one_displaces_from_the_snapshot_adds_no_delay():
    harness = EngineHarness(TASK_NAMES)
    harness.process_events([make_assigned_event(f"o{index}", 0, pickup_by=START_MS + HOUR) for index in range(32)])
    quote = quote_order(harness, make_assigned_event("new", 1, pickup_by=START_MS + MINUTE), ["c"])["c"]
    assert 0 <= quote.added_delay_s < quote.pickup.eta_s


def test_candidates_are_limited_by_their_orders(monkeypatch):
    harness = EngineHarness(TASK_NAMES)
    harness.process_events([make_assigned_event(f"o{index}", 0, "ab"[index % 2]) for index in range(5)])
    assignment = make_assigned_event("new", 1)
    monkeypatch.setattr(order_quotes, "MAX_CANDIDATE_ORDERS", 4)
    with pytest.raises(QueryError, match="more than 4 unfinished orders"):
        quote_order(harness, assignment, ["a", "b"])
    monkeypatch.setattr(order_quotes, "MAX_OPEN_ORDERS", 3)
    assert list(quote_order(harness, assignment, ["a", "b"])) == ["b"]


@pytest.mark.parametrize("lng", [LNG, 179.99])
def test_nearest_couriers_equal_a_full_sort_of_the_recent_positions(lng):
    rng = Random(0)
    now = START_MS + 30 * MINUTE
    pings = [
        Ping(
            f"c{index}",
            now - rng.randrange(30 * MINUTE),
            LAT + rng.uniform(-0.05, 0.05),
            (lng + rng.uniform(-0.05, 0.05) + 180) % 360 - 180,
        )
        for index in range(300)
    ]
    harness = EngineHarness(TASK_NAMES)
    harness.process_events(pings)
    harness.erase_courier(pings.pop().courier_id, now)
    recent_pings = [ping for ping in pings if now - ping.ts < 15 * MINUTE]
    recent_pings.sort(key=lambda ping: compute_distance_m(ping.lat, ping.lng, LAT, lng))
    assignment = OrderEvent("assigned", "new", now, "any", LAT, lng)
    assert list(quote_order(harness, assignment, nearest=20)) == [ping.courier_id for ping in recent_pings[:20]]
    assert set(quote_order(harness, assignment, nearest=200)) == {ping.courier_id for ping in recent_pings}


def test_nearest_couriers_include_those_located_by_a_stop_and_ids_break_ties():
    harness = EngineHarness(TASK_NAMES)
    assignment = make_assigned_event("new", 100)
    assert quote_order(harness, assignment, nearest=2) == {}
    harness.process_events([make_ping(0, 50, "pinged"), make_assigned_event("o", 0, "unlocated")])
    for courier_id in "cba":
        harness.process_events(
            [make_assigned_event(courier_id, 1, courier_id), make_outcome_event("picked_up", courier_id, 2)]
        )
    assert list(quote_order(harness, assignment, nearest=2)) == ["a", "b"]
    assert list(quote_order(harness, assignment, nearest=9)) == ["a", "b", "c", "pinged"]
