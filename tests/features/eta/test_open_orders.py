"""The arrays behind pickup requests: slot reuse, missing contexts, local time, and detached assignments."""

import numpy as np
import pytest

from curbcast.features.eta.order_array import NO_SLOT
from curbcast.features.eta.order_columns import OrderColumns
from curbcast.features.eta.order_operator import OrderEtaOperator
from curbcast.features.eta.pickup_features import FEATURE_SET
from curbcast.features.eta.triggers import ORDER_PROMISED
from curbcast.features.fleet.rows import Order
from curbcast.schemas.batch import STATE_ONLY
from tests.harness.engine_harness import build_batch
from tests.models.pickup.helpers import (
    LAT,
    LNG,
    collect_requests,
    compute_features_by_name,
    create_harness,
    get_prediction_id,
    make_assigned_event,
    make_outcome_event,
    make_ping,
    select_promises,
    to_timestamp_ms,
)


def get_operator(harness):
    return harness.context.get_operator(OrderEtaOperator)


@pytest.mark.parametrize("is_training", [False, True])
def test_slots_of_finished_orders_are_reused(is_training):
    harness = create_harness()
    process_batch = harness.engine.apply_batch if is_training else harness.process_batch
    for index in range(200):
        assignment = make_assigned_event(f"o{index}", 10 * index)
        process_batch(build_batch([assignment, make_outcome_event("picked_up", f"o{index}", 10 * index + 5)]))
    assert max(get_operator(harness)._open_orders.entries_by_slot) <= 1


def test_etas_of_orders_that_finish_within_one_batch_reach_their_own_keys():
    harness = create_harness()
    events = []
    for index in range(150):
        events.append(make_assigned_event(f"o{index}", index, f"c{index % 3}", current_eta_s=1000 + index))
        events.append(make_outcome_event("picked_up", f"o{index}", index + 0.5))
    harness.process_events(events)
    for index in range(150):
        order = harness.read_json(f"order:o{index}")
        assert order["promise"] == order["latest"]
        assert order["promise"]["eta_s"] == 1000 + index


def test_missing_context_is_captured_at_first_update():
    harness = create_harness()
    harness.process_events([make_assigned_event("a", 0, route_eta_s=240)], replay_mode=STATE_ONLY)
    assert "a" not in harness.tables["pickup-notes"]
    [update] = collect_requests(harness, [make_ping(5, 100)])
    assert get_prediction_id(update) == f"update:{to_timestamp_ms(5)}:ping:a"
    assert compute_features_by_name(update)["route_eta_s"] == 240
    assert harness.tables["pickup-notes"]["a"].updated_at_ms == to_timestamp_ms(5)


def test_local_time_of_each_update_follows_utc_offset_change():
    # Berlin's clocks went back from 03:00 to 02:00 at this time, on Sunday 27 October 2024.
    change_s = (1_729_990_800_000 - to_timestamp_ms(0)) / 1000
    pings = [make_ping(change_s + offset_s, 0) for offset_s in (-60, 0, 960)]
    requests = collect_requests(
        create_harness(timezone="Europe/Berlin"), [make_assigned_event("a", change_s - 180), *pings]
    )
    minutes = [
        round(compute_features_by_name(request)["hour"] * 60) for request in requests if request.rows["is_evaluated"]
    ]
    assert minutes == [177, 179, 120, 136]


def test_detached_assignment_equals_real_one_and_changes_no_state():
    harness = create_harness()
    harness.process_events([make_assigned_event("other", 0, metres=400), make_ping(10, -300)])
    operator = get_operator(harness)
    now = to_timestamp_ms(20)
    order = Order("a", now, "c", now, now, LAT, LNG)
    context = operator.capture_context(order, now)
    collector = operator.create_scratch_collector()
    collector.collect_detached_assignment(ORDER_PROMISED, now, 0, order, context, NO_SLOT)
    [detached] = collector.pickup_queue.take_events()

    assert not operator.pickup_queue
    harness.write_checkpoint()
    assert harness.written_bytes == {}
    [real] = select_promises(collect_requests(harness, [make_assigned_event("a", 20)]))
    np.testing.assert_equal(compute_features_by_name(detached.requests), compute_features_by_name(real))
    assert detached.requests["fallback_s"] == real["fallback_s"]


def test_columns_for_numpy_providers_agree_with_kernel_features():
    assignment = make_assigned_event("a", 30, pickup_by=to_timestamp_ms(500), dropoff_lat=LAT, dropoff_lng=LNG + 0.01)
    [request] = collect_requests(create_harness(), [make_ping(0, -700), assignment])
    columns = OrderColumns(request)
    features = dict(zip(FEATURE_SET.layout.names, FEATURE_SET.build_matrix(columns)[0], strict=True))
    assert columns.seconds_until["pickup_by"] == features["pickup_by_s"] == 470
    assert columns.offset_m["position"] == pytest.approx(-700j)
    assert columns.distance_m["dropoff"] == pytest.approx(features["trip_m"])
    assert np.isnan(columns.distance_m["stop"])
