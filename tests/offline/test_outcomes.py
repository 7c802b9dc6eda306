"""Every observed outcome is scored, and every other prediction is counted under its reason."""

from curbcast.schemas.accuracy import ACCURACY_KEY, summarise
from curbcast.schemas.events import OrderEvent
from curbcast.schemas.settings import HOUR
from tests.harness.engine_harness import EngineHarness
from tests.offline.test_backtest import run_backtest_command

START_MS = 1_772_409_600_000
TRIP_HEADER = "request_id,requested_at,completed_at,origin_lat,origin_lng,dest_lat,dest_lng,route_eta_s"


def review_trips(directory, *rows):
    lines = [TRIP_HEADER, *(f"{row},40.75,-73.99,40.77,-73.97,600" for row in rows)]
    (directory / "trips.csv").write_text("\n".join(lines))
    return run_backtest_command(directory, trips=directory / "trips.csv", predict="trip-eta")["trip-eta"]["review"]


def get_first_eta_counts(review):
    table = review["tables"]["Predictions by outcome"]
    return {outcome: counts["first ETAs"] for outcome, counts in table.items() if counts["first ETAs"]}


def test_slow_trip_is_scored(tmp_path):
    review = review_trips(tmp_path, "r1,2026-03-02T12:00Z,2026-03-02T12:10Z", "r2,2026-03-02T12:01Z,2026-03-02T13:50Z")
    assert review["tables"]["Error in seconds"]["model"]["MAE"] == 2970
    assert get_first_eta_counts(review) == {"scored": 2, "total": 2}


def test_expired_trip_does_not_get_the_label_of_a_later_one_with_its_id(tmp_path):
    review = review_trips(tmp_path, "r,2026-03-02T12:00Z,", "r,2026-03-09T12:00Z,2026-03-09T12:10Z")
    assert get_first_eta_counts(review) == {"scored": 1, "expired": 1, "total": 2}
    assert review["tables"]["Error in seconds"]["model"]["MAE"] == 0


def test_order_counts_add_up_by_reason(tmp_path):
    rows = [
        "order_id,assigned_at,pickup_by,picked_up_at,delivered_at,cancelled_at,unassigned_at,courier_id,lat,lng",
        "expired,2026-03-02T12:00Z,,,,,",
        "scheduled,2026-03-02T12:00Z,2026-03-05T15:00Z,2026-03-05T15:00Z,,,",
        "cancelled,2026-03-05T12:00Z,,,,2026-03-05T12:05Z,",
        "unassigned,2026-03-05T12:00Z,,,,,2026-03-05T12:05Z",
        "instant,2026-03-05T12:00Z,,2026-03-05T12:00Z,,,",
        "unreported,2026-03-05T12:00Z,,,2026-03-05T12:30Z,,",
        "open,2026-03-05T14:55Z,,,,,",
    ]
    rows[1:] = (f"{row},c{index},41.9,-87.7" for index, row in enumerate(rows[1:]))
    (tmp_path / "orders.csv").write_text("\n".join(rows))
    review = run_backtest_command(tmp_path, orders=tmp_path / "orders.csv", predict="pickup-eta")["pickup-eta"][
        "review"
    ]
    reasons = ("scored", "cancelled", "unassigned", "ended before the prediction", "time not reported", "still open")
    assert get_first_eta_counts(review) == dict.fromkeys((*reasons, "expired"), 1) | {"total": 7}


def test_pickup_after_the_label_ttl_is_scored_live_while_its_order_is_kept():
    harness = EngineHarness(["pickup-eta"])
    pickup_ms = START_MS + 75 * HOUR
    assignment = OrderEvent("assigned", "o", START_MS, "c", lat=41.9, lng=-87.7, pickup_by=pickup_ms)
    harness.process_events([assignment])
    harness.process_events([OrderEvent("cancelled", "other", START_MS + 60 * HOUR)])
    harness.process_events([OrderEvent("picked_up", "o", pickup_ms)])
    harness.write_checkpoint()
    (score,) = summarise(harness.store.online_keys[ACCURACY_KEY].values()).scores
    assert (score.kind, score.n, score.mae) == ("promise", 1, 600)
